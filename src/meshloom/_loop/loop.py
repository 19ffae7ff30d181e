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
from meshloom._base.signals import ctrl_c_kept, uninterrupted
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.holders import TreeHolder
from meshloom._checkpoint.io.read import Grow
from meshloom._checkpoint.io.renaming import Rename
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._compiler.strategy import Strategy, strategy_of
from meshloom._feeds.batches import Batch, PyTree
from meshloom._feeds.chunks import Chunks, Pace, Peers
from meshloom._feeds.outfeed import RowFunction, Valid, evaluate
from meshloom._layout.ambient import outside_other_mesh
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.formats import Placed, spans_hosts
from meshloom._layout.mesh import Mesh, check_optional_mesh
from meshloom._layout.patterns import Dims, Layouts
from meshloom._loop import calls
from meshloom._loop.builder import Builder
from meshloom._loop.changes import replace_state
from meshloom._loop.check import Check, check
from meshloom._loop.digests import take_digests
from meshloom._loop.edits import Edits
from meshloom._loop.explain import Report, explain
from meshloom._loop.metrics import Metrics
from meshloom._loop.programs import Programs
from meshloom._loop.progress import showing_progress
from meshloom._loop.schedule import Callback, Schedule
from meshloom._loop.steps import Steps
from meshloom._state.agreement import check_same
from meshloom._state.cell import create


class Loop(TreeHolder):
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
        plan: A `meshloom.Plan`, or one of its candidates, in place of `mesh`, `layouts`, `dims`, `update` and `frozen`.
            It also has a `batch_axis`, `batch_layouts` and `state_axis`, for those that are not given.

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
        strategy = replace(strategy, **{name: value for name, value in given.items() if value is not None})
        self._mesh = strategy.mesh
        with self._working():
            self._builder = Builder(step, state, strategy)
        self._held = self._builder.held
        self._programs = Programs(self._builder)
        self._latest: Steps | None = None
        self._pace, self._edits = Pace(), Edits()
        self._metrics: Metrics | None = None
        self._shared = spans_hosts(self._mesh.jax_mesh)
        self._peers = Peers(self._builder.arrangement) if self._shared else None
        self._steps = 0

    @property
    def mesh(self) -> Mesh:
        """The mesh that the loop runs on.

        Example:
            ```python
            import meshloom as ml

            loop = ml.Loop(lambda state, batch: (state, None), 0.0)
            feed = ml.Infeed([], mesh=loop.mesh)
            ```
        """
        return self._mesh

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

        It is None before the first run.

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
            return self._metrics and self._metrics.all(self._latest)

    @property
    def state(self) -> PyTree:
        """The state, with NumPy copies of its arrays. A `Variable` in it is the live one, and not a copy.

        Assign to it to replace the state. Editing the copy changes nothing until it is assigned back, so the
        loop's next use warns of such an edit. On several hosts, every process must read it or assign to it.

        Raises:
            ValueError: If an assigned tree differs in structure, shapes or dtypes, or between processes. The
                state is then as it was.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda state, batch: (state, None), {"w": np.ones(4, np.float32)})
            state = loop.state
            state["w"][0] = 5
            loop.state = state
            assert loop.state["w"].sum() == 8
            ```
        """
        self._edits.release()
        with self._working():
            copy = self._held.on_host()
            self._edits.watch(copy)
        return copy

    @state.setter
    def state(self, tree: PyTree) -> None:
        self._edits.forget()
        with self._working():
            replace_state(self._held, tree)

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
                self._metrics = metrics  # The callback may have made a run of its own.
            return self.metrics

    def update(self, fn: Callable[..., PyTree], *args: PyTree) -> None:
        """Replace the state by `fn(state, *args)`, computed on the devices with the state in its shards.

        Args:
            fn: Returns a state of the same structure, shapes and dtypes. It is written for one device, as the step is.
            *args: The same on every process. Their arrays and numbers are inputs of the compiled program, so new
                values need no new compilation.

        Raises:
            ValueError: If `fn` returns another kind of state. After that, or any error in `fn`, the state is as it was.

        Example:
            ```python
            import meshloom as ml

            loop = ml.Loop(lambda s: ({**s, "w": s["w"] - s["rate"]}, None), {"w": 1.0, "rate": 0.5})
            loop.update(lambda state, rate: {**state, "rate": rate}, 0.25)
            loop.step()
            assert loop.state["w"] == 0.75
            ```
        """
        self._call(calls.update, fn, args)

    def apply(self, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Compute `fn(state, *args)` on the devices, with the state in its shards. The state does not change.

        Args:
            fn: Any function that JAX can trace. It is written for one device, as the step is.
            *args: As for `update`. Arrays are split on their first dimension, as those of a batch are.

        Returns:
            What `fn` returns. Its arrays are JAX arrays, which later steps leave alone. On several hosts they are
            whole on every device, so that every process can read them.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda w, batch: (w, None), np.ones(4, np.float32))
            assert loop.apply(lambda w, x: x @ w, np.ones((2, 4))).tolist() == [4, 4]
            ```
        """
        return self._call(calls.application, fn, args)

    def evaluate(
        self, fn: RowFunction, batches: Iterable[PyTree], *, valid: Valid = None, summed: bool = False
    ) -> PyTree:
        """Compute a result for each row of a dataset, with the state in its shards.

        Args:
            fn: A function of `(state, batch, mask)` that returns arrays with a row for each row of the batch. `mask`
                is false on padding, which is added to a short batch. `fn` may also return the batch's leaves of
                strings, though it cannot look into them.
            batches: An iterable of global batches, such as an `Infeed`.
            valid: For a dataset that pads its own batches: the path of the leaf that is true on the real rows, or a
                function of the batch that computes that. The other rows count as padding.
            summed: Whether to add the rows up. The devices then sum each batch, and send only its totals.

        Returns:
            `fn`'s pytree with NumPy arrays, on every process. They hold all rows but the padding, in input order,
            or with `summed` their sums in 64 bits.

        Raises:
            ValueError: If there are no batches, or a result does not have a row for each row of the batch.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            loop = ml.Loop(lambda w, batch: (w, None), np.float32(2))
            batch = {"x": np.arange(3.0), "name": ["a", "b", ""], "real": np.array([True, True, False])}
            rows = loop.evaluate(lambda w, batch, mask: (batch["name"], w * batch["x"]), [batch], valid="real")
            assert dict(zip(*rows)) == {"a": 0, "b": 2}
            ```
        """
        _check_function(fn, "(state, batch, mask)")
        if not (valid is None or isinstance(valid, str) or callable(valid)):
            raise TypeError(f"valid= takes the path of a leaf of the batch, or a function of the batch, not {valid!r}.")

        def run(batch: PyTree, mask: Placed) -> PyTree:
            inputs = Batch.of((batch, mask))
            trace = partial(calls.evaluation, self._builder, fn, inputs, valid, summed)
            built = self._programs.call(fn, (calls.evaluation, inputs.signature, valid, summed), trace)
            call = built.steps.prepare(inputs)
            with uninterrupted():
                return built.result(call())

        self._begin()
        return evaluate(run, batches, self._builder.strategy, summed=summed)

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

    def restore(
        self, path: str | os.PathLike[str], *, partial: bool = False, rename: Rename | None = None, grow: Grow = False
    ) -> Unmatched:
        """Fill the state from a checkpoint. If that fails, the state is as it was.

        Args:
            path: Anything that `meshloom.restore` reads.
            partial: Whether to allow leaves that only the checkpoint has, or only the state. The latter keep their
                values. A warning shows both.
            rename: New names for the saved arrays, as for `meshloom.restore`.
            grow: The leaves that may be larger than they were saved, as for `meshloom.restore`.

        Returns:
            A record of the paths that only the state has, as `missing`, and only the checkpoint, as `unused`.

        Raises:
            CheckpointError: The checkpoint is missing or damaged, or does not fit the state.

        Example:
            ```python
            import numpy as np
            import meshloom as ml

            ml.save("weights", {"kernel": np.ones(4, np.float32)})
            loop = ml.Loop(lambda state, batch: (state, {}), {"w": np.zeros(4, np.float32)})
            loop.restore("weights", rename={"kernel": "w"})
            assert loop.state["w"].sum() == 4
            ```
        """
        self._edits.forget()
        with self._working():
            return self._held.restore(path, partial=partial, rename=rename, grow=grow)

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

    def _checkpoint_tree(self) -> PyTree:
        self._begin()
        if self._held.writes_outside:
            raise CheckpointError(
                "The step writes variables that are not in the loop's state, so a checkpoint would lose them. "
                "Put them in the state. To save the rest without them, pass loop.state in place of the loop."
            )
        with self._working():
            create(list(self._held.storage))
        return self._held.as_variables()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """For the loop's own work, as opposed to the user's dataset or callback."""
        with outside_other_mesh(self._mesh.jax_mesh), ctrl_c_kept():
            yield

    def _begin(self, depth: int = 1) -> None:
        """Before the state is used, `depth` frames below the user's call."""
        self._edits.warn(stacklevel=depth + 2)
        self._held.check_processes()

    def _call(self, kind: calls.Kind, fn: Callable[..., PyTree], args: tuple[PyTree, ...]) -> PyTree:
        _check_function(fn, "(state, *args)")
        self._begin(depth=2)
        with self._working():
            arguments = calls.Arguments.of(args)
            if self._shared:
                check_same(take_digests(arguments.inputs.paths, arguments.inputs.leaves), "Argument")
            built = self._programs.call(fn, (kind, arguments.signature), partial(kind, self._builder, fn, arguments))
            call = built.steps.prepare(arguments.inputs)
            with uninterrupted():
                results = call()
                if kind is calls.update:
                    self._held.set_constants(built.result(results))
            finish_on_cpu(self._mesh.jax_mesh, results)
            return built.result(results)

    def _agreed(self, batch: PyTree) -> Batch:
        checked = Batch.of(batch)
        self._begin(depth=2)
        if self._peers is not None:
            self._peers.agree_on_step(checked)
        return checked

    def _advance(self, steps: int) -> None:
        self._steps += steps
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


def _check_function(fn: object, arguments: str) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function of {arguments}, not {type(fn).__name__}.")


def _length(batches: Iterable[PyTree] | None, steps: int | None) -> int | None:
    """How many steps a run will take, if that can be known."""
    return min((n for n in (operator.length_hint(batches), steps) if n), default=None)


def _default_mesh(batch_axis: Any) -> Mesh:
    axes = [batch_axis or "data"] if not isinstance(batch_axis, tuple | list) else batch_axis
    if len(axes) != 1:
        raise ValueError(f"batch_axis={batch_axis!r} needs a mesh that gives each axis its size. Pass mesh=.")
    return Mesh({axes[0]: -1})
