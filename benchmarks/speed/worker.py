"""One process of one setting."""

import json
import os

from speed.settings import SETTINGS


def work(name, options, scratch):
    setting = SETTINGS[name]
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu"
    if on_cpu and setting.processes > 1 and hasattr(os, "sched_getaffinity"):
        # One core of this rank's share. JAX sizes its thread pools by it, so it comes before the imports.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    import jax
    from speed import compilation, jobs, race

    import meshloom as ml

    ml.initialize(cpu_devices=setting.devices // setting.processes if on_cpu and setting.devices else None)
    jax.config.update("jax_enable_compilation_cache", False)
    devices = jax.devices() if setting.processes == 1 else _first_of_each_process(jax.devices())
    mesh = ml.Mesh({"data": setting.devices or -1}, devices=devices)
    job = jobs.make_job(setting, options.quick)
    if setting.kind == "race":
        result = race.race(setting, job, mesh, options, scratch)
    else:
        measures = {
            "compile": compilation.compile_times,
            "pass": compilation.pass_times,
            "leaves": compilation.first_steps,
        }
        result = measures[setting.kind](job, mesh, options.rounds)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    result |= {"devices": mesh.size, "device": devices[0].device_kind, "cores": cores, "jax": jax.__version__}
    if jax.process_index() == 0:
        (scratch / "result.json").write_text(json.dumps(result))


def _first_of_each_process(devices):
    return list({device.process_index: device for device in reversed(devices)}.values())[::-1]
