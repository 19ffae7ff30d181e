"""Find the fastest way to run a step that fits, from shapes alone."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from meshloom import _cluster
from meshloom._base.counts import checked_count
from meshloom._compiler.strategy import RECOMPUTE, Options, Strategy
from meshloom._feeds.batches import PyTree
from meshloom._layout.mesh import Mesh
from meshloom._layout.patterns import Dims, Layouts
from meshloom._planner.result.plan import Plan
from meshloom._planner.search.layouts import axes_of, plain, plain_or_none
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.search import Effort, Search
from meshloom._planner.search.space import Space, splits
from meshloom._planner.targets.find import find_target
from meshloom._planner.targets.gpus import memory_notes

_COMPILES = 3
# An accelerator's compiler can take minutes over one large program.
_TIME_LIMIT = 180
_RECOMPUTE = tuple(level or "none" for level in RECOMPUTE)
_ALONE = "The job's other processes did not join this plan."


def plan(
    step: Callable[..., tuple[PyTree, PyTree]],
    state: PyTree | Callable[[], PyTree],
    batch: PyTree,
    *,
    target: str = "local",
    layouts: Layouts = None,
    dims: Dims | None = None,
    batch_layouts: Layouts = None,
    mesh: str | Mapping[str, int] | None = None,
    update: str | None = None,
    microbatches: int | None = None,
    memory_bytes: int | None = None,
    compiles: int | None = None,
    progress: Callable[[str], None] | None = None,
    frozen: str | None = None,
    recompute: str | None = None,
    time_limit: float | None = None,
    timed: bool = False,
) -> Plan:
    """Rank the strategies with which `Loop` could run a step. No state is allocated, unless `timed` asks for it.

    In a job of several processes, call it on all: they then measure the local target together, and get the same plan.

    Args:
        step: As for `Loop`.
        state: As for `Loop`. Its leaves may be `jax.ShapeDtypeStruct`s.
        batch: One batch, or its shapes.
        target: "local", whose devices are measured; GPUs, as in "h100:8" or, for four hosts, "h100:4x8"; or a TPU
            slice, as in "v5e:4x4" or, for two of them, "2xv5e:4x4".
        layouts: As for `Loop`. The axes that it names become axes of the meshes that are tried. Without it, some
            layouts are proposed.
        dims: As for `Loop`.
        batch_layouts: As for `Loop`. Its axes too become axes of the meshes.
        mesh: Fixes the mesh.
        update: Fixes `Loop`'s option of that name.
        frozen: Likewise.
        microbatches: Fixes the count that replaces the one given to `accumulate`. It must change no number.
        recompute: Fixes how much of a scanned layer the backward pass repeats: "none", "cheap", "most" or "all".
        memory_bytes: What one device may use, in place of what it has.
        compiles: How many of the most promising candidates to compile. By default three; more if none fits, and
            plain data parallelism for comparison.
        time_limit: Seconds. After the first, no compilation starts that is likely to end later. By default 180
            once a candidate fits, or no limit if `compiles` is given.
        timed: Whether to run a few steps of each candidate that fits, on a state of zeros, and rank by those.
        progress: Is given a line of text at each stage, and the first estimates as soon as there are any.

    Returns:
        A `Plan`, for `Loop(step, state, plan=...)`. If nothing fits, it says by how much.

    Raises:
        ValueError: If an option is wrong, or no candidate compiles.
        ImportError: If the target's compiler is not installed.

    Example:
        ```python
        import jax
        import jax.numpy as jnp
        import meshloom as ml

        def step(w, x):
            return w - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w).mean())(w), None

        w, x = jnp.zeros((32, 32)), jnp.ones((16, 32))
        loop = ml.Loop(step, w, plan=ml.plan(step, w, x))
        loop.step(x)
        ```
    """
    microbatches = None if microbatches is None else checked_count("microbatches", microbatches)
    memory_bytes = None if memory_bytes is None else checked_count("memory_bytes", memory_bytes)
    compiles = None if compiles is None else checked_count("compiles", compiles)
    if recompute not in (None, *_RECOMPUTE):
        raise ValueError(f"recompute is one of {_RECOMPUTE}, not {recompute!r}.")
    fixed: dict[str, Any] = {"update": update, "frozen": frozen, "microbatches": microbatches}
    fixed = {name: value for name, value in fixed.items() if value is not None}
    fixed |= {"recompute": RECOMPUTE[_RECOMPUTE.index(recompute)]} if recompute else {}
    given = replace(Options(**fixed), layouts=plain(layouts), dims=plain(dims), batch_layouts=batch_layouts)
    if time_limit is not None and not (isinstance(time_limit, Real) and float(time_limit) > 0):
        raise ValueError(f"time_limit is a positive number of seconds, not {time_limit!r}.")
    say = progress or (lambda text: None)
    if timed and str(target).strip().lower() != "local":
        raise ValueError(f"timed=True runs the step, and the devices of {target} are not here. Plan without it.")
    found = find_target(target)
    is_alone = found.name == "local" and found.chip is not None
    if timed and is_alone:
        raise ValueError(f"timed=True runs the step, so every process must call plan. {_ALONE}")

    say("Tracing the step")
    # One live device serves, unless the step or its variables are tied to a mesh.
    names = list(dict.fromkeys([*axes_of(given.layouts, plain_or_none(batch_layouts)), *["model"] * (layouts is None)]))
    shapes: list[Any] = [dict(x for x in own.items() if x != ("model", 1)) for own in splits(len(found.devices), names)]
    if mesh is not None:
        fixed["mesh"] = Mesh(mesh.shape if isinstance(mesh, Mesh) else mesh, devices=found.devices).shape
        shapes = [fixed["mesh"]]
    meshes = [Mesh(dict.fromkeys(names, 1)), *(Mesh(shape, devices=found.devices) for shape in shapes)]
    layout_options = {"layouts": given.layouts, "dims": given.dims, "batch_layouts": batch_layouts}
    problem = Problem(step, state, batch, [Strategy(each, **layout_options) for each in meshes])
    if microbatches and not problem.microbatches:
        raise ValueError("microbatches= has no effect on a step that does not call meshloom.accumulate.")
    if microbatches and problem.obstacle and problem.counts != [microbatches]:
        raise ValueError(
            f"microbatches={microbatches} would change the step's numbers ({problem.obstacle}). "
            "Plan without it, or change the count that the step gives accumulate."
        )
    space = Space(problem, given, fixed, found.devices)

    if found.chip is None:
        say("Measuring the devices")
    with _cluster.compiling():
        rates = found.rates(has_tables=bool(space.work.tables))
        rates = replace(rates, chip=replace(rates.chip, memory_bytes=memory_bytes or rates.chip.memory_bytes))
        seconds = time_limit or (math.inf if compiles else _TIME_LIMIT)
        effort = Effort(compiles or _COMPILES, seconds, time_limit is not None, bool(timed), found.chip is None)
        say("Estimating the candidates")
        search = Search(problem, space, rates, found.host_room(), effort, say)
        strategies, candidates = zip(*search.run(), strict=True)
    largest = [] if candidates[0].fits else search.largest_arrays(strategies[0])
    proposed = space.proposal.layouts(["model"]) if layouts is None else None
    notes = [*memory_notes(found.name, candidates[0].peak_bytes, candidates[0].fits), *search.notes(strategies[0])]
    if problem.obstacle and microbatches is None:
        notes.insert(0, f"The step keeps its own microbatches: others would change its numbers ({problem.obstacle}).")
    notes += [f"{_ALONE} So the rates are assumed. Call plan on every process to have them measured."] * is_alone
    return Plan(found.name, rates.chip, list(candidates), len(search.prices), proposed, largest, notes)
