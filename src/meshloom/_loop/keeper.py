"""All that a loop does with its state but step it: reading, replacing, restoring, and running other functions."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from meshloom._base.signals import ctrl_c_kept, uninterrupted
from meshloom._checkpoint.errors import CheckpointError
from meshloom._checkpoint.holders import TreeHolder
from meshloom._checkpoint.io.read import Grow
from meshloom._checkpoint.io.renaming import Rename
from meshloom._checkpoint.io.unmatched import Unmatched
from meshloom._compiler.strategy import Strategy
from meshloom._feeds.batches import Batch, PyTree
from meshloom._feeds.outfeed import RowFunction, Valid, evaluate
from meshloom._layout.ambient import outside_other_mesh
from meshloom._layout.dispatch import finish_on_cpu
from meshloom._layout.formats import Placed, spans_hosts
from meshloom._layout.mesh import Mesh
from meshloom._loop import calls
from meshloom._loop.builder import Builder
from meshloom._loop.changes import replace_state
from meshloom._loop.digests import take_digests
from meshloom._loop.edits import Edits
from meshloom._loop.programs import Programs
from meshloom._state.agreement import check_same
from meshloom._state.cell import create


class StateKeeper(TreeHolder):
    def __init__(self, step: Callable[..., tuple[PyTree, PyTree]], state: PyTree, strategy: Strategy) -> None:
        self._mesh, self._shared = strategy.mesh, spans_hosts(strategy.mesh.jax_mesh)
        with self._working():
            self._builder = Builder(step, state, strategy)
        self._held, self._programs, self._edits = self._builder.held, Programs(self._builder), Edits()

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


def _check_function(fn: object, arguments: str) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function of {arguments}, not {type(fn).__name__}.")
