"""Run a step written for one device on a mesh."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from meshloom import _cluster
from meshloom._base.signals import uninterrupted
from meshloom._cluster.recovery import journal
from meshloom._compiler.strategy import Strategy, strategy_of
from meshloom._feeds.batches import Batch, PyTree
from meshloom._feeds.chunks import Chunks, Pace, Peers
from meshloom._layout.ambient import outside_other_mesh
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.mesh import Mesh, check_optional_mesh
from meshloom._layout.patterns import Dims, Layouts
from meshloom._loop.check import Check, check
from meshloom._loop.explain import Report, explain
from meshloom._loop.keeper import StateKeeper
from meshloom._loop.metrics import Metrics
from meshloom._loop.progress import showing_progress
from meshloom._loop.schedule import Callback, Schedule
from meshloom._loop.steps import Steps


class Loop(StateKeeper):
    """Runs a step that is written for one device on a mesh, with the numbers that one device would give.

    On several hosts, every process makes the loop from the same state, and calls the same methods in the same order.

    Args:
        step: A function of `(state, batch)` that returns `(state, metrics)`. The state that it returns must have the
            structure, shapes and dtypes of the one that it was given.
        state: A pytree, which is copied. Or a function of no arguments that returns one, whose arrays are then
            created already sharded.
        mesh: The devices. The default is all of them, on one axis.
        layouts: How leaves of the state are split over model axes, such as `{"*/mlp/up": (None, "model")}`. Or rules
            for the dimensions that `dims` names, such as `"heads:model"`.
        dims: Names for the dimensions of leaves, by pattern of paths.
        update: "sharded" also splits the state over `state_axis`, and "replicated" does not. "layerwise" splits it,
            and gathers one layer's weights at a time.
        batch_axis: The axis or axes that split the rows of a batch. The default is "data".
        batch_layouts: Layouts for the leaves of a batch that are not to be split on their first dimension alone.
        state_axis: The axis or axes that the state is sharded over. The default is all that split the batch.
        frozen: "gathered" keeps the leaves that the step never changes gathered between steps.
        interleave: How many times a microbatch goes round the stages of a pipeline, which divides the bubble by about
            that. The default is 2 where the layers and the microbatches divide evenly, and otherwise 1.
        plan: A `meshloom.Plan`, or one of its candidates, in place of `mesh`, `layouts`, `dims`, `update` and `frozen`.
            It also has a `batch_axis`, `batch_layouts`, `state_axis` and `interleave`, for those that are not given.

    Raises:
        TypeError: If `step`, `mesh` or `plan` is of the wrong kind.
        ValueError: If an option does not fit the mesh or the state, or a leaf cannot be put on a device.

    Example:
        ```python
        import jax
        import numpy as np
        import meshloom as ml

        def step(w, x):
            loss, gradient = jax.value_and_grad(lambda w: ((x @ w - 1) ** 2).mean())(w)
            return w - 0.1 * gradient, loss

        loop = ml.Loop(step, np.zeros(4, np.float32), mesh=ml.Mesh("data:-1"))
        losses = loop.run([np.ones((8, 4))] * 10)
        assert losses[-1] < losses[0]
        ```
    """

    def __init__(
        self,
        step: Callable[..., tuple[PyTree, PyTree]],
        state: PyTree | Callable[[], PyTree],
        *,
        mesh: Mesh | None = None,
        layouts: Layouts = None,
        dims: Dims | None = None,
        update: str = "sharded",
        batch_axis: str | tuple[str, ...] | None = None,
        batch_layouts: Layouts = None,
        state_axis: str | tuple[str, ...] | None = None,
        frozen: str = "sharded",
        interleave: int | None = None,
        plan: object = None,
    ) -> None:
        if plan is not None and (mesh, layouts, dims, update, frozen) != (None, None, None, "sharded", "sharded"):
            raise ValueError("A plan sets mesh, layouts, dims, update and frozen. Give either the plan or those.")
        if not callable(step):
            raise TypeError(f"step must be a function of (state, batch), not {type(step).__name__}.")
        check_optional_mesh(mesh)
        if plan is not None:
            strategy = strategy_of(plan)
        else:
            strategy = Strategy(
                mesh or _default_mesh(batch_axis), update=update, layouts=layouts, dims=dims, frozen=frozen
            )
        given: dict[str, Any] = {"batch_axis": batch_axis, "batch_layouts": batch_layouts, "state_axis": state_axis}
        given["interleave"] = interleave
        strategy = replace(strategy, **{name: value for name, value in given.items() if value is not None})
        super().__init__(step, state, strategy)
        self._latest: Steps | None = None
        self._pace = Pace()
        self._metrics: Metrics | None = None
        self._peers = Peers(self._builder.arrangement) if self._shared else None
        self._steps = self._runs = 0

    @property
    def steps(self) -> int:
        """How many steps this object has run. It starts at 0, and a restore does not change it.

        Example:
            ```python
            import meshloom as ml

            loop = ml.Loop(lambda count: (count + 1, None), 0)
            loop.run(None, steps=3)
            assert loop.steps == 3
            ```
        """
        return self._steps

    @property
    def metrics(self) -> PyTree:
        """The metrics of the last `run`, with a row for each step that finished, even if the run then raised.

        It is None before the first run. While the run goes on, as in a callback, its arrays are read-only.

        Example:
            ```python
            import meshloom as ml

            def batches():
                yield from (1.0, 2.0)
                raise OSError("The disk has gone.")

            loop = ml.Loop(lambda total, x: (total + x, total + x), 0.0)
            try:
                loop.run(batches())
            except OSError:
                assert list(loop.metrics) == [1, 3]
            ```
        """
        with self._working():
            return self._metrics and self._metrics.all(self._latest, is_running=self._runs > 0)

    def step(self, batch: PyTree = None) -> PyTree:
        """Run one step.

        Args:
            batch: The global batch, or None for a step that takes none.

        Returns:
            The step's metrics as JAX arrays. On accelerators it returns before they are ready.

        Raises:
            ValueError: If the batch cannot be split, or the step returns another kind of state.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda total, x: (total + x.sum(), {"mean": x.mean()}), 0.0)
            assert loop.step(np.arange(8.0))["mean"] == 3.5
            ```
        """
        # Not `_working`, whose signal handler would add a tenth to a small step.
        with outside_other_mesh(self._mesh.jax_mesh):
            checked = self._agreed(batch)
            program = self._program(checked)
            call = program.prepare(checked)
            with uninterrupted():
                results = call()
                self._advance(1)
            finish_on_cpu(self._mesh.jax_mesh, results)
            return program.unpacked(results, program.result_structure)[0]

    def run(
        self,
        batches: Iterable[PyTree] | None,
        *,
        steps: int | None = None,
        callback: Callback | None = None,
        every: int | None = None,
        progress: bool = False,
    ) -> PyTree:
        """Run a step for each batch. The steps go to the devices in groups of up to 64, called dispatches.

        Args:
            batches: An iterable of global batches, such as an `Infeed`. None for a step that takes no batch.
            steps: The most steps to run. The default is to go on until the batches end.
            callback: Called after each dispatch with the metrics of the steps since its last call, a row a step.
                It may use the loop: evaluate, update or save it. A true result on any process ends the run on all.
            every: Call `callback` after exactly this many steps each time, and after the last step.
            progress: Whether the first process shows a progress bar on standard error.

        Returns:
            The metrics as NumPy arrays, with a row a step. If the run raises, `metrics` has those so far.

        Raises:
            ValueError: As `step` does, or if neither `batches` nor `steps` would end the run.
            RuntimeError: If the batches or the callback raised on another process.

        Example:
            ```python
            import meshloom as ml

            loop = ml.Loop(lambda w: (w / 2, {"loss": w}), 1.0)
            metrics = loop.run(None, steps=100, every=5, callback=lambda rows: rows["loss"][-1] < 0.01)
            assert len(metrics["loss"]) == 10
            ```
        """
        if not isinstance(progress, bool):
            raise TypeError(f"progress= is True or False, not {progress!r}.")
        chunks, metrics = Chunks(batches, steps, self._pace, self._peers), Metrics(self._pace)
        self._begin()
        schedule = Schedule(callback, every, chunks, metrics, shared=self._shared)
        self._metrics = metrics
        is_shown = progress and (not self._shared or jax.process_index() == 0)
        with showing_progress(metrics, _length(batches, steps)) if is_shown else nullcontext(lambda: None) as show:
            self._runs += 1
            try:
                while chunk := chunks.peek(partial(self._capacity, schedule.room())):
                    with self._working():
                        program = self._program(chunk[0])
                        call = program.prepare_chunk(chunk)
                        with uninterrupted():
                            metrics.add(program, call(), len(chunk))
                            chunks.done(len(chunk))
                            schedule.count(len(chunk))
                            self._advance(len(chunk))
                        metrics.fetch(leaving=0 if schedule.is_due else 1)
                    show()
                    if schedule.is_due:
                        schedule.report()
                schedule.report()
            except BaseException:
                # Other processes may not be here, and a callback that uses the loop would wait for them.
                if not self._shared:
                    schedule.report()
                raise
            finally:
                self._runs -= 1
                self._metrics = metrics  # The callback may have made a run of its own.
            with self._working():
                return metrics.all(self._latest, is_running=False)

    def check(self, batch: PyTree = None) -> Check:
        """Run a step on the mesh and on one device, and compare the two. The state and `steps` stay as they are.

        Args:
            batch: As for `step`.

        Returns:
            A report that is `ok` if both agree and give no NaN. If not, it prints the first operation at fault, and
            its line in your code.

        Raises:
            MemoryError: Before anything runs, if one device cannot hold the step.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda w, x: (w + x.mean(), None), np.zeros(4, np.float32))
            report = loop.check(np.arange(8.0))
            assert report.ok, report
            ```
        """
        with self._working():
            checked = self._agreed(batch)
            return check(self._program(checked), checked)

    def explain(self, batch: PyTree = None) -> Report:
        """Say how each leaf is held and why, and what a step sends and holds. It runs nothing.

        Args:
            batch: The batch to compile for, whose leaves may be `jax.ShapeDtypeStruct`s. The default is the last.

        Returns:
            A report, which prints as tables.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda w, x: (w + x.mean(0), None), np.zeros(4096, np.float32))
            print(loop.explain(np.ones((8, 4096))))
            ```
        """
        with self._working():
            return explain(self._builder, self._latest if batch is None else self._program(Batch.of(batch)))

    @contextmanager
    def profile(self, folder: str | os.PathLike[str]) -> Iterator[None]:
        """Write a JAX profiler trace of the steps that run inside a `with` block, for TensorBoard or Perfetto.

        Args:
            folder: Where to write. Each of several processes writes in a subfolder of its own, such as `process-0`.

        Yields:
            Nothing. The trace is written when the block ends.

        Example:
            ```python
            import meshloom as ml

            loop = ml.Loop(lambda count: (count + 1, None), 0)
            with loop.profile("traces"):
                loop.run(None, steps=5)
            ```
        """
        if jax.process_count() > 1:
            folder = os.path.join(folder, f"process-{jax.process_index()}")
        self._wait()
        with jax.profiler.trace(os.fspath(folder), create_perfetto_trace=True):
            yield
            self._wait()

    def _agreed(self, batch: PyTree) -> Batch:
        checked = Batch.of(batch)
        self._begin(depth=2)
        if self._peers is not None:
            self._peers.agree_on_step(checked)
        return checked

    def _advance(self, steps: int) -> None:
        self._steps += steps
        journal.stepped(steps)
        if self._shared:
            _cluster.progress(self._steps)

    def _wait(self) -> None:
        jax.block_until_ready([cell.source for cell in self._held.storage if not cell.pending])

    def _capacity(self, room: int, batch: Batch) -> int:
        with outside_other_mesh(self._mesh.jax_mesh):
            return min(room, self._program(batch).capacity)

    def _program(self, batch: Batch) -> Steps:
        self._latest = self._programs.training(batch)
        return self._latest


def _length(batches: Iterable[PyTree] | None, steps: int | None) -> int | None:
    """How many steps a run will take, if that can be known."""
    return min((n for n in (operator.length_hint(batches), steps) if n), default=None)


def _default_mesh(batch_axis: Any) -> Mesh:
    axes = [batch_axis or "data"] if not isinstance(batch_axis, tuple | list) else batch_axis
    if len(axes) != 1:
        raise ValueError(f"batch_axis={batch_axis!r} needs a mesh that gives each axis its size. Pass mesh=.")
    return Mesh({axes[0]: -1})
