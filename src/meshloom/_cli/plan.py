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
from meshloom._cli.cache import cache_compilations
from meshloom._cli.training.settings import PRECISIONS, choose
from meshloom._cluster.environment import may_have_accelerator

_JOB_KEYS = ("step", "state", "batch", "layouts", "dims", "batch_layouts")
_USAGE = "Give --model gpt2, or script.py:make_job, whose function returns (step, state, batch)."


def register(app: typer.Typer) -> None:
    app.command("plan")(make_plan)


def make_plan(
    job: Annotated[
        str | None, typer.Argument(help="script.py:make_job, a function that returns (step, state, batch).")
    ] = None,
    model: Annotated[str | None, typer.Option(help="gpt2 (124M), gpt2-medium, gpt2-large or gpt2-xl.")] = None,
    target: Annotated[str, typer.Option(help="A TPU slice such as v5e:4x4 or v4:2x2x4, or local.")] = "local",
    batch: Annotated[int | None, typer.Option(min=1, help="Rows a step for --model; 64 by default.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="Tokens a row for --model; 1024 by default.")] = None,
    precision: Annotated[str | None, typer.Option(help="float32 (the default) or bfloat16, for --model.")] = None,
    mesh: Annotated[str | None, typer.Option(help="Try only this mesh, such as data:8,model:2.")] = None,
    update: Annotated[str | None, typer.Option(help="Try only sharded, replicated or layerwise.")] = None,
    microbatches: Annotated[int | None, typer.Option(min=1, help="Try only this count.")] = None,
    memory: Annotated[float | None, typer.Option(help="GiB that a device may use; by default all.")] = None,
    compiles: Annotated[int | None, typer.Option(min=1, help="How many to compile; up to 3 by default.")] = None,
    cpu_devices: Annotated[int | None, typer.Option(min=1, help="Make the local CPU this many devices.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the plan to this JSON file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Rank meshes and update strategies for a job, with the compiler's memory figures, without running it."""
    if (job is None) == (model is None):
        raise ValueError(_USAGE)
    if job is not None and (batch, context, precision) != (None, None, None):
        raise ValueError("--batch, --context and --precision are for --model. A script sets its own.")
    if memory is not None and not 0 < memory < 2**20:
        raise ValueError(f"--memory is the GiB of one device, such as 14.5, not {memory}.")
    if out is not None and (out.is_dir() or not out.parent.is_dir()):
        raise ValueError(f"--out must name a file in a folder that exists, not {out}.")
    is_local = target.strip().lower() == "local"
    if not is_local:
        # Before a script's first use of JAX, which would load libtpu to look for chips.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
    elif not may_have_accelerator():
        # JAX cannot load a program for absent chips, and only a CPU's is known to keep its memory figures.
        cache_compilations()

    import meshloom as ml

    if cpu_devices is not None:
        ml.initialize(cpu_devices=cpu_devices)
    with redirect_stdout(sys.stderr):
        arguments = _from_script(job) if job else _gpt2(model or "", batch or 64, context, precision or "float32")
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
            )
    print(json.dumps(plan.to_dict()) if as_json else plan)
    if out is not None:
        plan.save(out)


def _check_cpu_devices(mesh: str) -> None:
    import jax

    needed, present = abs(math.prod(parse_axes(mesh).values())), jax.device_count()
    if needed > present and jax.default_backend() == "cpu":
        raise ValueError(
            f"The mesh {mesh} needs {needed} devices, but the local CPU has {present}. "
            f"Pass --cpu-devices {needed}, or a --target with enough chips."
        )


@contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """A spinner with a clock on a terminal, and a line a stage elsewhere."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda text: print(text, file=sys.stderr, flush=True)
        return
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, transient=True) as display:
        task = display.add_task("Starting the compiler")
        yield lambda text: display.update(task, description=text)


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


def _gpt2(name: str, rows: int, context: int | None, precision: str) -> dict[str, Any]:
    """Clipping and AdamW on float32 weights, with the layers stacked and recomputed in the backward pass."""
    import jax
    import optax

    import meshloom as ml

    precision = PRECISIONS[choose("--precision", precision, PRECISIONS)]
    model = ml.models.GPT2.named(name, stacked=True, remat=True, compute_dtype=precision)
    if context is not None and context > model.context:
        raise ValueError(f"{name} reads at most {model.context} tokens; lower --context to that.")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def state() -> dict[str, Any]:
        params = model.init(jax.random.key(0))
        return {"params": params, "optimizer": optimizer.init(params)}

    def step(state: dict[str, Any], ids: jax.Array) -> tuple[dict[str, Any], jax.Array]:
        loss, grads = ml.accumulate(model.loss, state["params"], ids, microbatches=1)
        updates, slots = optimizer.update(grads, state["optimizer"], state["params"])
        return {"params": optax.apply_updates(state["params"], updates), "optimizer": slots}, loss

    ids = jax.ShapeDtypeStruct((rows, (context or model.context) + 1), "int32")
    return {"step": step, "state": state, "batch": ids, "layouts": model.layouts}
