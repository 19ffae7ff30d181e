"""Run a step written for one device on a mesh."""

import inspect
import os
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from meshloom import _cluster
from meshloom._base.signals import uninterrupted
from meshloom._checkpoint.holders import TreeHolder
from meshloom._compiler.collectives import Replicas
from meshloom._compiler.hlo import find_collectives
from meshloom._feeds.batches import Batch
from meshloom._feeds.chunks import Chunks, Pace, agree_on_step
from meshloom._feeds.outfeed import evaluate
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.formats import spans_hosts
from meshloom._layout.mesh import Mesh, tracing_for
from meshloom._layout.patterns import batch_axis_of
from meshloom._loop.explain import Report, describe_leaf
from meshloom._loop.held import HeldState, NumbersChange
from meshloom._loop.metrics import Metrics
from meshloom._loop.program import Program
from meshloom._loop.storage import UPDATES
from meshloom._ops.accumulate import Override, overriding
from meshloom._state.outline import is_variable
from meshloom._state.scope import Traced, current_scope, forget_inner_traces, trace
from meshloom._state.variable import Variable

_EVALUATORS_KEPT = 16


class _Choice(Protocol):
    def _loop_options(self) -> dict[str, Any]:
        """`mesh`, `layouts`, `dims`, `update` and `microbatches`."""


class Loop(TreeHolder):
    """Runs `step(state, batch) -> (state, metrics)` on a mesh, with the numbers that one device would give.

    `state` is any pytree, which is copied, or a function of no arguments, whose result is created already
    sharded. `layouts` and `dims` split leaves over model axes; `update` says whether they are also split over
    `batch_axis`. Batch leaves are split on their first dimension unless `batch_layouts` says otherwise.
    A `plan` from `meshloom.plan` stands in for `mesh`, `layouts`, `dims` and `update`.
    """

    def __init__(
        self,
        step: Callable[..., tuple[Any, Any]],
        state: Any,
        *,
        mesh: Mesh | None = None,
        layouts: Any = None,
        dims: Mapping[str, Any] | None = None,
        update: str = "sharded",
        batch_axis: str | None = None,
        batch_layouts: Any = None,
        plan: _Choice | None = None,
    ) -> None:
        self._override = Override(None)
        if plan is not None:
            if (mesh, layouts, dims, update) != (None, None, None, "sharded"):
                raise ValueError("A plan sets mesh, layouts, dims and update. Give either the plan or those.")
            if not hasattr(plan, "_loop_options"):
                raise TypeError(f"plan= takes a meshloom.Plan, such as Plan.load('plan.json'), not {plan!r}.")
            chosen = plan._loop_options()  # noqa: SLF001
            mesh, layouts, dims, update = (chosen[key] for key in ("mesh", "layouts", "dims", "update"))
            self._override = Override(chosen["microbatches"])
        if not callable(step):
            raise TypeError(f"step must be a function of (state, batch), not {type(step).__name__}.")
        if mesh is not None and not isinstance(mesh, Mesh):
            raise TypeError(f"mesh= takes a meshloom.Mesh, such as Mesh('data:4'), not {mesh!r}.")
        if update not in UPDATES:
            raise ValueError(f"update is one of {UPDATES}, not {update!r}.")
        self._mesh = mesh or Mesh({batch_axis or "data": -1})
        self._replicas = Replicas(self._mesh.jax_mesh, _batch_axis(self._mesh, batch_axis, layouts))
        self._user_step, self._update, self._batch_layouts = step, update, batch_layouts
        with _cluster.compiling():
            self._held = HeldState(state, self._mesh, self._replicas, layouts, dims, update)
        self._programs: dict[Hashable, Program] = {}
        self._evaluators: dict[Hashable, Program] = {}
        self._latest: Program | None = None
        self._pace = Pace()
        self._shared = spans_hosts(self._mesh.jax_mesh)
        self._steps = 0

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def steps(self) -> int:
        """How many steps this object has run."""
        return self._steps

    @property
    def state(self) -> Any:
        """The user's pytree, with host copies of its arrays. Its variables are the live ones, not copies.

        On several hosts every process must read it.
        """
        return self._held.on_host()

    def step(self, batch: Any = None) -> Any:
        """Run one step on the global batch. Returns its metrics, without waiting for accelerators."""
        checked = Batch.of(batch)
        if self._shared:
            self._held.check_processes()
            agree_on_step(checked)
        program = self._program(checked)
        call = program.prepare(checked)
        with uninterrupted():
            results = call()
            self._advance(1)
        finish_on_cpu(self._replicas.mesh, results)
        return _unpacked(program, results)[0]

    def run(self, batches: Iterable[Any] | None, *, steps: int | None = None) -> Any:
        """Run a step for each batch, many to a dispatch, until the batches end or `steps` have run.

        Returns the metrics on the host, with a row a step. `batches` is None for a step with no input.
        """
        chunks = Chunks(batches, steps, self._pace, shared=self._shared)
        metrics = Metrics(self._pace)
        self._held.check_processes()
        try:
            while chunk := chunks.peek(lambda batch: self._program(batch).capacity):
                program = self._program(chunk[0])
                call = program.prepare_chunk(chunk)
                with uninterrupted():
                    results = call()
                    chunks.done(len(chunk))
                    self._advance(len(chunk))
                metrics.add(program, results, len(chunk))
        finally:
            chunks.close()
        return metrics.stacked(self._latest)

    def evaluate(self, fn: Callable[[Any, Any, Any], Any], batches: Iterable[Any]) -> Any:
        """Apply `fn(state, batch, mask)`, which gives a result a row, and return all rows in input order.

        A short batch is padded, with `mask` false on the padding, and those rows are left out of the result.
        """
        self._held.check_processes()
        return evaluate(self._evaluator(fn), batches, self._mesh, self._replicas.axis, self._batch_layouts)

    def explain(self, batch: Any = None) -> Report:
        """How each leaf is held and why, and what the step sends and holds for `batch` or the last batch."""
        program = self._latest if batch is None else self._program(Batch.of(batch))
        leaves = [describe_leaf(path, storage) for path, storage in self._held.listed()]
        if program is None:
            return Report(dict(self._mesh.shape), self._update, leaves)
        compiled, is_chunk = program.compiled()
        collectives = find_collectives(compiled.as_text() or "", self._mesh.size, outer_loops=int(is_chunk))
        return Report(
            dict(self._mesh.shape),
            self._update,
            leaves,
            collectives,
            list(program.notes),
            compiled,
            self._replicas.platform,
        )

    def restore(self, path: str | os.PathLike[str], *, partial: bool = False) -> None:
        """Fill the state from a checkpoint. If that fails, the state is as it was."""
        if self._held.restore(path, partial=partial):
            self._forget_programs()

    @contextmanager
    def profile(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        """Write a JAX profiler trace of the steps run inside the block, for TensorBoard or Perfetto.

        Each of several processes writes in a subfolder of its own, such as `process-0`.
        """
        if jax.process_count() > 1:
            folder = os.path.join(folder, f"process-{jax.process_index()}")
        self._wait()
        with jax.profiler.trace(os.fspath(folder), create_perfetto_trace=True):
            yield
            self._wait()

    def _checkpoint_tree(self) -> Any:
        self._held.check_processes()
        outside = self._held.closed_over
        if any(program.cells[i] in outside for program in self._programs.values() for i in program.written):
            warnings.warn(
                "The step writes variables that are not in the loop's state, and the checkpoint leaves "
                "them out. Put them in the state to have them saved.",
                stacklevel=3,
            )
        return self._held.as_variables()

    def _evaluator(self, fn: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """`fn` on the live state, as a function of a batch and a mask that are `Placed`, or split by rows."""

        def body(inputs: tuple[Any, Any]) -> Any:
            return _as_arrays(fn(self._held.read(current_scope()), *inputs))  # type: ignore[arg-type]

        def evaluate(batch: Any, mask: Any) -> Any:
            inputs = Batch.of((batch, mask))
            key = fn, inputs.signature
            if key not in self._evaluators:
                if len(self._evaluators) == _EVALUATORS_KEPT:
                    del self._evaluators[next(iter(self._evaluators))]
                self._evaluators[key] = self._build(lambda: self._trace(body, inputs), inputs, None)
            program = self._evaluators[key]
            call = program.prepare(inputs)
            with uninterrupted():
                results = call()
            return _unpacked(program, results)

        return evaluate

    def _advance(self, steps: int) -> None:
        self._steps += steps
        if self._shared:
            _cluster.progress(self._steps)

    def _wait(self) -> None:
        jax.block_until_ready([cell.source for cell in self._held.storage if not cell.pending])

    def _forget_programs(self) -> None:
        self._programs.clear()
        self._evaluators.clear()

    def _program(self, batch: Batch) -> Program:
        program = self._programs.get(batch.signature)
        if program is None:
            program = self._build(lambda: self._trace_step(batch), batch, self._batch_layouts)
            self._programs[batch.signature] = program
        self._latest = program
        return program

    def _build(self, trace: Callable[[], Traced], batch: Batch, layouts: Any) -> Program:
        inputs = batch.formats(self._mesh, self._replicas.axis, layouts)
        with _cluster.compiling():
            traced = trace()
            formats = self._held.formats(traced.cells)
            names = [path for path, _ in self._held.listed()]
            return Program(traced, names, formats, inputs, self._replicas, layerwise=self._update == "layerwise")

    def _trace(self, body: Callable[[Any], Any], batch: Batch) -> Traced:
        forget_inner_traces()
        with tracing_for(self._mesh), overriding(self._override):
            return trace(body, list(self._held.storage), [batch.abstract()])

    def _trace_step(self, batch: Batch) -> Traced:
        def body(inputs: Any) -> Any:
            scope = current_scope()
            assert scope is not None
            state = self._held.read(scope)
            arguments = () if inputs is None and _takes_one(self._user_step) else (inputs,)
            with self._held.guarding_constants():
                result = self._user_step(state, *arguments)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise ValueError(
                    "The step must return a pair, (state, metrics). With no metrics, return (state, None)."
                )
            metrics = _as_arrays(result[1])
            self._held.write(scope, result[0])
            # The extra result gives `run` something to wait for when the step has no metrics.
            return metrics, True

        try:
            return self._trace(body, batch)
        except NumbersChange as change:
            self._held.make_arrays(change.dtypes)
        except AttributeError as error:
            # The step may treat a Python number as an array, which under `jax.jit` it would be.
            numbers = self._held.constants_that_are(error.obj)
            if not numbers:
                raise
            self._held.make_arrays(numbers)
        self._forget_programs()
        return self._trace_step(batch)


def _batch_axis(mesh: Mesh, given: str | None, layouts: Any) -> str:
    """The axis that was named, by `batch_axis=` or by a rule for "batch"; or else "data"."""
    axis = given or batch_axis_of(layouts)
    if axis not in mesh.shape and (axis != "data" or (mesh.size > 1 and not layouts and "model" not in mesh.shape)):
        raise ValueError(f"The mesh {mesh} has no axis {axis!r} to split the batch over. Name one with batch_axis=.")
    return axis


def _unpacked(program: Program, results: list[jax.Array]) -> Any:
    return program.result_structure.unflatten(f.unpack(r) for f, r in zip(program.results, results, strict=True))


def _takes_one(step: Callable[..., Any]) -> bool:
    try:
        inspect.signature(step).bind(None, None)
    except TypeError:
        return True
    return False


def _as_arrays(results: Any) -> Any:
    return jax.tree.map(_metric, results, is_leaf=is_variable)


def _metric(leaf: Any) -> jax.Array:
    try:
        return jnp.asarray(leaf.value if isinstance(leaf, Variable) else leaf)
    except TypeError:
        raise ValueError(f"Metrics and results must be arrays or numbers, not {leaf!r}.") from None
