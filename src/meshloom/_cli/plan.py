"""`meshloom plan`: will it fit, and with which mesh?"""

import inspect
import json
import math
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from meshloom._base.axes import parse_axes
from meshloom._base.host import is_host
from meshloom._base.text import printable
from meshloom._cli.cache import cache_compilations
from meshloom._cli.named_job import MODELS, named_job
from meshloom._cluster.environment import may_have_accelerator, process_count

_JOB_KEYS = ("step", "state", "batch", "layouts", "dims", "batch_layouts")
_USAGE = "Give --model gpt2, or script.py:make_job, whose function returns (step, state, batch)."


def register(app: typer.Typer) -> None:
    app.command("plan")(make_plan)


def make_plan(
    job: Annotated[
        str | None, typer.Argument(help="script.py:make_job, a function that returns (step, state, batch).")
    ] = None,
    model: Annotated[str | None, typer.Option(help=f"One of {', '.join(MODELS)}.")] = None,
    target: Annotated[str, typer.Option(help="GPUs (h100:8, h100:4x8), TPUs (v5e:4x4, 2xv5e:4x4) or local.")] = "local",
    batch: Annotated[
        int | None, typer.Option(min=1, help="Rows a step for --model; 64, or a Llama's one a device if more.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens a row for --model; 1024, or a Llama's 4096.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="For --model: float32, a Llama's bfloat16, int8 or float8.")
    ] = None,
    lora: Annotated[int | None, typer.Option(min=1, help="For --model: train only adapters of this rank.")] = None,
    quantize: Annotated[str | None, typer.Option(help="With --lora: hold the frozen weights in int8 or nf4.")] = None,
    mesh: Annotated[str | None, typer.Option(help="Try only this mesh, such as data:8,model:2.")] = None,
    update: Annotated[str | None, typer.Option(help="Try only sharded, replicated or layerwise.")] = None,
    microbatches: Annotated[int | None, typer.Option(min=1, help="Try only this count.")] = None,
    frozen: Annotated[str | None, typer.Option(help="Try only sharded or gathered.")] = None,
    recompute: Annotated[str | None, typer.Option(help="Try only none, cheap, most or all.")] = None,
    memory: Annotated[float | None, typer.Option(help="GiB that a device may use; by default all.")] = None,
    compiles: Annotated[int | None, typer.Option(min=1, help="How many to compile; up to 3 by default.")] = None,
    time_limit: Annotated[float | None, typer.Option(help="Seconds to search; 180 by default.")] = None,
    timed: Annotated[bool, typer.Option("--timed", help="Run the best few, and rank by their real times.")] = False,
    cpu_devices: Annotated[int | None, typer.Option(min=1, help="Make the local CPU this many devices.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the plan to this JSON file.")] = None,
    picture: Annotated[Path | None, typer.Option(help="Draw the time and the memory in this SVG file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Find the fastest way to run a job that fits, with the compiler's memory figures, without running it."""
    if (job is None) == (model is None):
        raise ValueError(_USAGE)
    if job is not None and any(x is not None for x in (batch, context, precision, lora, quantize)):
        raise ValueError(
            "--batch, --context, --precision, --lora and --quantize are for --model. A script sets its own."
        )
    if quantize and not lora:
        raise ValueError("--quantize is for weights that are not trained, so it needs --lora.")
    if memory is not None and not 0 < memory < 2**20:
        raise ValueError(f"--memory is the GiB of one device, such as 14.5, not {memory}.")
    for option, file in (("--out", out), ("--picture", picture)):
        if file is not None and (file.is_dir() or not file.parent.is_dir()):
            raise ValueError(f"{option} must name a file in a folder that exists, not {file}.")
    is_local = target.strip().lower() == "local"
    if not is_local:
        # Before a script's first use of JAX, which would load libtpu to look for chips.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    elif not may_have_accelerator():
        # JAX cannot load a program for absent chips, and only a CPU's is known to keep its memory figures.
        cache_compilations()

    import jax

    import meshloom as ml

    if cpu_devices is not None or (is_local and process_count() > 1):
        ml.initialize(cpu_devices=cpu_devices)
    with redirect_stdout(sys.stderr):
        arguments = (
            _from_script(job) if job else named_job(model or "", target, batch, context, precision, lora, quantize)
        )
        if mesh is not None and is_local:
            _check_cpu_devices(mesh)
        with _progress() as progress:
            plan = ml.plan(
                **arguments,
                target=target,
                mesh=mesh,
                update=update,
                microbatches=microbatches,
                memory_bytes=None if memory is None else max(1, int(memory * 2**30)),
                compiles=compiles,
                progress=progress,
                frozen=frozen,
                recompute=recompute,
                time_limit=time_limit,
                timed=timed,
            )
    if is_local and jax.process_index():
        return
    print(json.dumps(plan.to_dict()) if as_json else plan)
    if out is not None:
        plan.save(out)
    if picture is not None:
        picture.write_text(plan.to_svg(), encoding="utf-8")


def _check_cpu_devices(mesh: str) -> None:
    import jax

    needed, present = abs(math.prod(parse_axes(mesh).values())), jax.device_count()
    if needed > present and is_host(jax.default_backend()):
        raise ValueError(
            f"The mesh {mesh} needs {needed} devices, but the local CPU has {present}. "
            f"Pass --cpu-devices {needed}, or a --target with enough chips."
        )


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A line a stage, and on a terminal a spinner with a clock under them."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda text: print(printable(text), file=sys.stderr, flush=True)
        return
    columns = SpinnerColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True) as display:
        display.add_task("")
        yield lambda text: console.print(printable(text), markup=False, highlight=False, emoji=False)


def _from_script(job: str) -> dict[str, Any]:
    file, _, name = job.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{job!r} names no function. {_USAGE}")
    if not Path(file).is_file():
        raise FileNotFoundError(f"There is no script {file!r}.")
    sys.path.insert(0, str(Path(file).resolve().parent))
    make = runpy.run_path(file, run_name=Path(file).stem).get(name)
    if not callable(make):
        raise ValueError(f"{file} defines no function {name!r}.")
    try:
        inspect.signature(make).bind()
    except TypeError as error:
        raise ValueError(
            f"{job} cannot be called with no arguments ({error}). Name a function that takes none and returns "
            "(step, state, batch)."
        ) from None
    made = make()
    if isinstance(made, tuple | list) and len(made) in (3, 4):
        made = dict(zip(_JOB_KEYS, made, strict=False))
    if (
        not isinstance(made, Mapping)
        or not {*_JOB_KEYS[:3]} <= made.keys() <= {*_JOB_KEYS}
        or not callable(made["step"])
    ):
        raise ValueError(
            f"{job} must return (step, state, batch), those and layouts, or a dict with the keys "
            "step, state and batch, and any of layouts, dims and batch_layouts."
        )
    return dict(made)
