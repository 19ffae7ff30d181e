"""One way to run a step, as a plan keeps it."""

from dataclasses import dataclass
from typing import Any

from meshloom._compiler.report.hlo import Collective
from meshloom._compiler.strategy import Options, Strategy, options_of, strategy_of
from meshloom._layout.mesh import Mesh
from meshloom._planner.cost.estimate import Cost
from meshloom._planner.search.layouts import plain, plain_or_none


@dataclass(frozen=True)
class Candidate(Options):
    """One way to run the step, as the compiler saw it. `Loop` takes it as `plan=`. Sizes are for one device.

    Attributes:
        mesh, update, frozen, layouts, dims, batch_axis, batch_layouts, state_axis, interleave: What `Loop` is given.
        microbatches: The count that replaces the one given to `accumulate`. None leaves the step as it is.
        recompute: What the backward pass of a scanned layer computes again: None; "cheap", which is all but the
            products; "most", which is all but what attention and other kernels take and give; or "all".
        peak_bytes: The compiler's figure for one step.
        fits, excess_bytes: Whether that and `host_bytes` are within what JAX grants, and by how much they are not.
        state_bytes: The part of the peak that is the state, as it is stored on the device.
        gathered_bytes: The part that is gathered weights and gradients, by estimate.
        activation_bytes: The rest.
        host_bytes: The state that is kept in the host's memory.
        collectives: Those of the compiled program. None if the compiler refused it for its size.
        estimated_step_seconds: The sum of the next three.
        arithmetic_seconds: Computing, and reading and writing memory.
        communication_seconds: Sending, less what overlaps with that.
        bubble_seconds: Waiting for the other stages of a pipeline.
        measured_step_seconds: With `timed=True`, what a step took.

    The parts of the time and of the peak are None in a plan that was saved without them.

    Example:
        ```python
        import jax.numpy as jnp
        import meshloom as ml

        plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4), jnp.ones(8), compiles=1)
        for candidate in plan.candidates:
            print(candidate.mesh, candidate.update, candidate.peak_bytes, candidate.estimated_step_seconds)
        ```
    """

    mesh: dict[str, int]
    peak_bytes: int
    fits: bool
    excess_bytes: int
    state_bytes: int
    collectives: list[Collective] | None
    estimated_step_seconds: float
    gathered_bytes: int | None = None
    activation_bytes: int | None = None
    host_bytes: int = 0
    arithmetic_seconds: float | None = None
    communication_seconds: float | None = None
    bubble_seconds: float | None = None
    measured_step_seconds: float | None = None


@dataclass(frozen=True)
class LargeArray:
    """One of `plan.largest_arrays`, which lists them when nothing fits.

    Attributes:
        name: The path of a leaf of the state, or the operation that makes an activation.
        shape: The whole leaf's, or the activation's on one device.
        dtype: Its name.
        device_bytes: What it takes on one device.

    Example:
        ```python
        import jax.numpy as jnp
        import meshloom as ml

        plan = ml.plan(lambda w, x: (w + x.mean(), None), jnp.zeros(4096), jnp.ones(8), memory_bytes=100)
        print(plan.largest_arrays[0].name, plan.largest_arrays[0].device_bytes)
        ```
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    device_bytes: int


def candidate_of(
    strategy: Strategy, price: Cost, peak: int, excess: int, collectives: list[Collective] | None
) -> Candidate:
    """The compiler gives only the peak, so what it has beyond the state is shared out as the estimate is."""
    working = max(0, peak - price.state_bytes)
    gathered = working * price.gathered_bytes // max(1, price.working_bytes)
    return Candidate(
        **options_of(strategy) | {"batch_layouts": plain_or_none(strategy.batch_layouts)},
        mesh=dict(strategy.mesh.shape),
        peak_bytes=peak,
        fits=not excess,
        excess_bytes=excess,
        state_bytes=price.state_bytes,
        collectives=collectives,
        estimated_step_seconds=price.seconds,
        gathered_bytes=gathered,
        activation_bytes=working - gathered,
        host_bytes=price.host_bytes,
        arithmetic_seconds=price.arithmetic,
        communication_seconds=price.communication,
        bubble_seconds=price.bubble,
    )


def read_candidate(*, collectives: Any, mesh: Any, interleave: int | None = 1, **fields: Any) -> Candidate:
    """From JSON. The figures of a plan from before version 3 are for stages that are not interleaved."""
    listed = None if collectives is None else [Collective(**plain(entry)) for entry in collectives]
    return Candidate(collectives=listed, mesh=dict(mesh), interleave=interleave, **plain(fields))


@strategy_of.register
def _(x: Candidate) -> Strategy:
    return Strategy(Mesh(x.mesh), **options_of(x))
