import os
import platform
from importlib.util import find_spec
from unittest.mock import Mock

import jax
import pytest
from processes import python, records, run_all

import meshloom as ml
from meshloom._cluster import environment, gpus
from meshloom._cluster import initialize as cluster
from meshloom._cluster.environment import Job
from meshloom._cluster.faults import Timeouts

SLURM = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4"}
KUBERNETES = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "JOB_COMPLETION_INDEX": "1"}
MPICH = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALRANKID": "1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2"}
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
        (KUBERNETES, Job("kubernetes", None)),
        (KUBERNETES | {"MESHLOOM_PROCESS_COUNT": "1"}, None),
        (KUBERNETES | {"TPU_WORKER_HOSTNAMES": "a,b"}, Job("tpu", 2)),
        (MPICH, Job("mpich", 2)),
        (MPICH | SLURM | {"SLURM_STEP_NODELIST": "a"}, Job("mpich", 2)),
        ({"PMI_SIZE": "4"} | SLURM | {"SLURM_STEP_NODELIST": "a"}, Job("slurm", 4)),
        (TORCHRUN, Job("torchrun", 2)),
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


def test_tpu_addresses_may_be_in_a_file(environ, tmp_path):
    file = tmp_path / "addresses"
    environ.update(TPU_PROCESS_ADDRESSES_PATH=str(file), TPU_WORKER_HOSTNAMES="localhost")
    with pytest.raises(OSError, match="which TPU_PROCESS_ADDRESSES_PATH names"):
        environment.find_job()
    file.write_text("\n")
    with pytest.raises(ValueError, match="lists no address"):
        environment.find_job()
    file.write_text("a:8471,b:8471,c:8471\n")
    assert environment.find_job() == Job("tpu", 3)


@pytest.mark.parametrize(
    ("variables", "address"),
    [
        ({"SLURM_STEP_NODELIST": "a,b"}, "a:61447"),
        ({"SLURM_STEP_NODELIST": "gpu[007-009,012],b", "SLURM_STEP_ID": "2"}, "gpu007:61449"),
        ({"SLURM_STEP_NODELIST": "rack[1,2]-n[03-04]", "JAX_COORDINATOR_PORT": "70"}, "rack1-n03:70"),
        ({"SLURM_STEP_NODELIST": "a", "JAX_COORDINATOR_ADDRESS": "b:70"}, "b:70"),
    ],
)
def test_under_slurm_rank_0_is_on_the_first_node(environ, variables, address):
    environ.update(SLURM | variables)
    assert environment.find_job().coordinator() == address


@pytest.mark.parametrize(
    ("present", "variables", "share"),
    [
        (8, {}, [4, 5, 6, 7]),
        (2, {}, [1]),
        (0, {}, None),
        (8, {"CUDA_VISIBLE_DEVICES": "-1"}, None),
        (8, {"CUDA_VISIBLE_DEVICES": ""}, None),
        (8, {"CUDA_VISIBLE_DEVICES": "5,7,-1,1,2"}, [1]),
        (8, {"CUDA_VISIBLE_DEVICES": "GPU-8932f937,GPU-0e4c1d22"}, [1]),
        (8, {"JAX_CUDA_VISIBLE_DEVICES": "0,1"}, [1]),
        (8, {"JAX_CUDA_VISIBLE_DEVICES": "2,3,6,7"}, [6, 7]),
        (8, {"JAX_CUDA_VISIBLE_DEVICES": "0,1", "CUDA_VISIBLE_DEVICES": "-1"}, None),
        (8, {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_the_second_of_two_launched_ranks_gets_half_of_the_visible_gpus(
    environ, monkeypatch, present, variables, share
):
    environ.update(variables, JAX_PLATFORMS="cuda")
    monkeypatch.setattr(gpus, "present_count", lambda: present)
    assert gpus.equal_share(1, 2) == share


def test_ranks_cannot_share_one_gpu_but_may_each_be_given_one(environ, monkeypatch):
    environ.update(LAUNCHED, JAX_PLATFORMS="cuda", MESHLOOM_LOCAL_COUNT="2", MESHLOOM_LOCAL_RANK="1")
    environ.update(CUDA_VISIBLE_DEVICES="3")
    monkeypatch.setattr(gpus, "present_count", lambda: 8)
    with pytest.raises(ValueError, match="2 processes cannot share 1 GPU"):
        cluster._launched_gpus(Job("launch", 2), Mock(rank=1, exchange=lambda _, ours: [ours, ours]))
    channel = Mock(rank=1, exchange=lambda _, ours: [[0, "2", "all"], ours])
    assert cluster._launched_gpus(Job("launch", 2), channel) == [0]


@pytest.mark.parametrize(
    ("variables", "gpu"),
    [
        ({}, [3]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, [3]),
        ({"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"ROCR_VISIBLE_DEVICES": "0"}, [0]),
        ({"JAX_CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [7]),
        ({"JAX_LOCAL_DEVICE_IDS": "0,1"}, None),
    ],
)
def test_the_fourth_task_of_a_node_takes_a_gpu_that_it_can_see(environ, variables, gpu):
    environ.update(variables, SLURM_LOCALID="3")
    assert cluster._scheduled_gpus(Job("slurm", 8)) == gpu


@pytest.fixture
def join(environ, monkeypatch):
    """Stands in for `jax.distributed.initialize`, so that nothing is asked of any server."""
    monkeypatch.setattr(jax.distributed, "initialize", Mock())
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("variables", "method", "count"),
    [
        (KUBERNETES, None, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, None, 2),
        (MPICH, "mpi4py", 2),
        ({"OMPI_COMM_WORLD_SIZE": "3", "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}, "ompi", 3),
    ],
)
def test_jax_finds_the_jobs_that_give_no_address(environ, monkeypatch, join, variables, method, count):
    environ.update(variables)
    monkeypatch.setattr(cluster, "find_spec", lambda name: name)
    cluster._join_as_jax_does(environment.find_job(), Timeouts())
    assert join.call_args.kwargs.items() >= {"cluster_detection_method": method, "num_processes": count}.items()
    assert "coordinator_address" not in join.call_args.kwargs


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "2"}, "-x JAX_COORDINATOR_ADDRESS"),
        (MPICH, "Install mpi4py"),
        (KUBERNETES, r"jax\[k8s\]"),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, "TPU_WORKER_ID"),
        (TORCHRUN, "meshloom launch"),
    ],
)
def test_a_job_that_cannot_be_joined_is_an_error_with_a_way_out(environ, monkeypatch, join, variables, remedy):
    environ.update(variables)
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    join.side_effect = ValueError("coordinator_address should be defined.")
    with pytest.raises(ValueError, match=f"cannot join the others.*{remedy}.*MESHLOOM_PROCESS_COUNT=1"):
        cluster._join_as_jax_does(environment.find_job(), Timeouts())


def test_a_job_that_strangers_could_reach_needs_a_secret(environ, monkeypatch):
    environ.update(MPICH)
    monkeypatch.setattr(cluster, "Channel", None)  # No socket is opened, whatever the outcome.
    with pytest.raises(ValueError, match=r"listens at 192\.0\.2\.1 needs a secret.*MESHLOOM_SECRET"):
        cluster._join_at("192.0.2.1", 7070, environment.find_job(), Timeouts())


@pytest.mark.processes
@pytest.mark.skipif(find_spec("kubernetes") is not None, reason="JAX would call the cluster's server")
def test_a_pod_of_an_indexed_job_does_not_train_alone():
    (result,) = run_all([python("import meshloom; meshloom.initialize()")], [KUBERNETES])
    assert "a job of Kubernetes, but it cannot join the others: JAX does not find rank 0" in result.stderr


ALONE = """
import json, resource, sys
import jax, numpy as np
import meshloom as ml
from meshloom._cluster import meeting
from meshloom._cluster.watch import activity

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
jax.monitoring.register_scalar_listener(lambda *_, **__: excused.append(len(activity.marks)))
jax.jit(lambda x: x + 1)(1)
print(f"excused={[max(excused), len(activity.marks)]}")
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


THREADS = """
import glob, pathlib, jax, meshloom as ml
ml.initialize(cpu_devices=3)
jax.numpy.ones(3).block_until_ready()
print(sum("XLAEigen" in pathlib.Path(name).read_text() for name in glob.glob("/proc/self/task/*/comm")))
"""


@pytest.mark.processes
@pytest.mark.skipif(platform.system() != "Linux", reason="reads the threads' names from /proc")
def test_each_cpu_device_has_two_threads_to_wait_with():
    (done,) = run_all([python(THREADS)], [{"PJRT_NPROC": 1}])
    assert int(done.stdout) == 6
