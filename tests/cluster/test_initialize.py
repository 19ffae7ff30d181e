import os
import platform

import jax
import pytest
from processes import python, records, run_all

import meshloom as ml
from meshloom._cluster import environment
from meshloom._cluster import initialize as cluster
from meshloom._cluster.environment import Job

SLURM = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}
LAUNCHED = {"MESHLOOM_PROCESS_COUNT": "2", "MESHLOOM_RANK": "0"}


@pytest.fixture
def environ(monkeypatch):
    """An empty environment, for code that only reads it."""
    jax.devices()
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cluster, "keep_freed_memory", lambda: None)
    return os.environ


@pytest.mark.parametrize(
    ("variables", "job"),
    [
        ({}, None),
        (LAUNCHED, Job("launch", 2)),
        (LAUNCHED | {"MESHLOOM_MEMBER": "0"}, None),
        (LAUNCHED | SLURM | {"SLURM_STEP_NODELIST": "a"}, Job("launch", 2)),
        ({"MESHLOOM_PROCESS_COUNT": "1"}, None),
        (SLURM, None),
        (SLURM | {"SLURM_STEP_NODELIST": "a"}, Job("slurm", 4)),
        (SLURM | {"SLURM_STEP_NODELIST": "a", "SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"OMPI_COMM_WORLD_SIZE": "3"}, Job("ompi", 3)),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "MEGASCALE_NUM_SLICES": "2"}, Job("tpu", 4)),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b", "JAX_PLATFORMS": "cpu"}, None),
        ({"TPU_ML_PLATFORM": "JAX"}, Job("tpu", None)),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, None),
        ({"KUBERNETES_SERVICE_HOST": "a"}, None),
    ],
)
def test_the_job_is_read_from_the_environment(environ, variables, job):
    environ.update(variables)
    assert environment.find_job() == job
    assert environment.process_count() == ((job and job.count) or 1)


def test_once_jax_has_started_only_the_present_count_is_accepted(environ):
    ml.initialize(cpu_devices=8)
    with pytest.raises(RuntimeError, match=r"too late for cpu_devices=3: JAX has already started, with 8"):
        ml.initialize(cpu_devices=3)


def test_once_jax_has_started_it_cannot_join(environ):
    environ.update(LAUNCHED)
    with pytest.raises(RuntimeError, match="too late to join"):
        ml.initialize()


@pytest.mark.parametrize(
    "options",
    [{"cpu_devices": n} for n in (0, 2.5, "2", True)] + [{"stall_timeout": s} for s in (0, "soon", float("nan"))],
)
def test_bad_settings_are_named(environ, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        ml.initialize(**options)


@pytest.mark.parametrize(("gpus", "processes", "share"), [(8, 2, [4, 5, 6, 7]), (2, 2, [1]), (0, 2, None)])
def test_local_ranks_share_the_gpus(environ, monkeypatch, gpus, processes, share):
    environ.update(JAX_PLATFORMS="cuda", MESHLOOM_LOCAL_COUNT=str(processes), MESHLOOM_LOCAL_RANK="1")
    monkeypatch.setattr(environment, "gpu_count", lambda: gpus)
    assert cluster._own_gpus() == share


def test_open_mpi_with_no_address_says_what_to_pass(environ, monkeypatch):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match="-x JAX_COORDINATOR_ADDRESS"):
        cluster._detection(Job("ompi", 2))


ALONE = """
import json, resource, sys
import jax, numpy as np
import meshloom as ml
from meshloom._cluster import meeting
from meshloom._cluster.channel import activity

def page_faults():
    np.ones(2**26, np.uint8)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    np.ones(2**26, np.uint8)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

sockets = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and sockets.append(event))
untuned, platforms = page_faults(), jax.config.jax_platforms
ml.initialize(cpu_devices=3)
assert jax.config.jax_platforms == platforms
print(f"faults={[untuned, page_faults()]}")
print(f"devices={jax.device_count()}")
ml.initialize(cpu_devices=3)
print(f"sockets={json.dumps(sockets)}")

meeting.excuse_compilations()
excused = []
jax.monitoring.register_scalar_listener(lambda *_, **__: excused.append(len(activity.compilations)))
jax.jit(lambda x: x + 1)(1)
print(f"excused={[max(excused), len(activity.compilations)]}")
"""


@pytest.fixture(scope="module")
def alone():
    (result,) = run_all([python(ALONE)])
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.processes
def test_alone_it_makes_the_devices_and_touches_no_network(alone):
    assert (records(alone, "devices"), records(alone, "sockets")) == ([3], [[]])


@pytest.mark.processes
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is tuned")
def test_freed_memory_is_reused(alone):
    ((untuned, tuned),) = records(alone, "faults")
    assert tuned < untuned / 4


@pytest.mark.processes
def test_any_compilation_by_xla_is_excused_while_it_lasts(alone):
    assert records(alone, "excused") == [[1, 0]]
