"""A traced step, rewritten for the mesh and compiled on demand: for one step, and for a chunk of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from meshloom import _cluster
from meshloom._compiler.collectives import Replicas
from meshloom._compiler.sharding import shard_step
from meshloom._feeds import batches
from meshloom._feeds.batches import Batch
from meshloom._graph import jaxprs
from meshloom._layout.formats import Format, spans_hosts
from meshloom._layout.transfer import place
from meshloom._state.cell import create
from meshloom._state.scope import Traced

# A chunk's inputs and results take at most this much on a device.
_CHUNK_BYTES = 2**22
_CHUNK_STEPS = 64


class Program:
    """Reads and writes the cells of `traced`, and returns its flat results, whole on every device."""

    def __init__(
        self,
        traced: Traced,
        names: list[str],
        formats: list[Format],
        inputs: list[Format],
        replicas: Replicas,
        *,
        layerwise: bool,
    ) -> None:
        self.cells, self.formats, self.inputs = traced.cells, formats, inputs
        self._names = names
        self._replicas = replicas
        # With one process the check still catches a launched script that never joined the others.
        self._agreed = jax.process_count() > 1 and not spans_hosts(replicas.mesh)
        self.result_structure: Any
        results, self.result_structure = jax.tree.flatten(traced.results)
        self.results = [Format(r.shape, r.dtype, replicas.mesh, ((),) * r.ndim) for r in results]
        self._step = shard_step(
            traced.jaxpr,
            [*formats, *inputs],
            [*(cell.per_replica for cell in self.cells), *[True] * len(inputs)],
            [*formats, *[None] * len(results)],
            replicas,
            layerwise=layerwise,
        )
        self.notes = self._step.notes
        graph = self._step.graph
        self.written = [i for i in range(len(formats)) if graph.outputs[i] is not graph.inputs[i]]
        self._kept = sorted(set(range(len(formats))) - set(self.written))
        # Python code in the step may raise after a donated state has been overwritten.
        self._may_fail = jaxprs.calls_host(traced.jaxpr)
        if self._may_fail:
            self.notes += ("The step calls back into Python, so its state is not donated and is held twice.",)
        step_bytes = sum(format.device_bytes for format in [*inputs, *self.results])
        self.capacity = min(_CHUNK_STEPS, max(1, _CHUNK_BYTES // max(1, step_bytes)))
        self._stacked = [batches.stacked_format(format, self.capacity) for format in inputs]

    @cached_property
    def single(self) -> jax.stages.Compiled:
        return self._compile(self._one_step, [format.stored for format in self.inputs])

    @cached_property
    def chunk(self) -> jax.stages.Compiled:
        """The number of steps is an argument, so one compilation serves every length, with the same bits."""
        count = Format((), np.dtype(np.int32), self._replicas.mesh, ())
        return self._compile(self._many_steps, [format.stored for format in [count, *self._stacked]])

    def compiled(self) -> tuple[jax.stages.Compiled, bool]:
        """A compiled form, if possible one that exists already, and whether it is the chunk."""
        only_chunk = "chunk" in vars(self) and "single" not in vars(self)
        return (self.chunk if only_chunk else self.single), only_chunk

    def prepare(self, batch: Batch) -> "Call":
        arguments = [place(leaf, format, copy=False) for leaf, format in zip(batch.leaves, self.inputs, strict=True)]
        return Call(self, self.single, arguments)

    def prepare_chunk(self, chunk: Sequence[Batch]) -> "Call":
        """Read the call's results with `rows`."""
        if self.capacity == 1:
            return self.prepare(chunk[0])
        stacks = [
            batches.stack([batch.leaves[i] for batch in chunk], format, stacked)
            for i, (format, stacked) in enumerate(zip(self.inputs, self._stacked, strict=True))
        ]
        return Call(self, self.chunk, [np.int32(len(chunk)), *stacks])

    def rows(self, results: list[jax.Array], count: int) -> list[np.ndarray]:
        """A chunk's results on the host, a row a step."""
        return [np.asarray(result)[None if self.capacity == 1 else slice(count)].copy() for result in results]

    def buffers(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """The state in this program's formats: what it writes, and what it only reads."""
        if not self._agreed:
            _cluster.agree("program", self._facts())
            self._agreed = True
        if any(cell.pending for cell in self.cells):
            for cell, format in zip(self.cells, self.formats, strict=True):
                cell.request(format)
            create(self.cells)
        buffers = [cell.buffer(format) for cell, format in zip(self.cells, self.formats, strict=True)]
        return [buffers[i] for i in self.written], [buffers[i] for i in self._kept]

    def execute(self, compiled: jax.stages.Compiled, state: tuple[Any, Any], arguments: list[Any]) -> list[jax.Array]:
        written, results = compiled(*state, arguments)
        if self._may_fail:
            jax.block_until_ready((written, results))
            self._step.errors.release(self._replicas.mesh)
        for i, buffer in zip(self.written, written, strict=True):
            self.cells[i].commit(buffer, self.formats[i])
        return results

    def _one_step(self, written: list[Any], kept: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        state = dict(zip([*self.written, *self._kept], [*written, *kept], strict=True))
        buffers = [*(state[i] for i in range(len(state))), *inputs]
        values = self._step(*(f.unpack(b) for f, b in zip([*self.formats, *self.inputs], buffers, strict=True)))
        results = [format.pack(value) for format, value in zip(self.results, values[len(state) :], strict=True)]
        return [self.formats[i].pack(values[i]) for i in self.written], results

    def _many_steps(self, written: list[Any], kept: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        count, *stacks = inputs

        def body(index: jax.Array, carry: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            batch = [lax.dynamic_index_in_dim(stack, index, keepdims=False) for stack in stacks]
            written, results = self._one_step(carry[0], kept, batch)
            written = lax.with_sharding_constraint(written, [self.formats[i].sharding for i in self.written])
            results = lax.with_sharding_constraint(results, [format.sharding for format in self.results])
            return written, [
                lax.dynamic_update_index_in_dim(t, r, index, 0) for t, r in zip(carry[1], results, strict=True)
            ]

        tables = [jnp.zeros((self.capacity, *format.stored.shape), format.stored.dtype) for format in self.results]
        return lax.fori_loop(np.int32(0), count, body, (written, tables))

    def _facts(self) -> dict[str, Any]:
        mesh = self._replicas.mesh
        return {
            "the mesh": [list(mesh.shape.items()), [device.id for device in mesh.devices.flat]],
            "the structure of the state": [
                f"{name} {f.dtype}{list(f.shape)} on {f.spec}"
                for name, f in zip(self._names, self.formats, strict=False)
            ],
            "the program": jaxprs.fingerprint(self._step.graph) if jax.process_count() > 1 else None,
        }

    def _compile(self, fn: Any, inputs: list[jax.ShapeDtypeStruct]) -> jax.stages.Compiled:
        written, kept = ([self.formats[i].stored for i in group] for group in (self.written, self._kept))
        with _cluster.compiling():
            return (
                jax.jit(
                    fn,
                    donate_argnums=() if self._may_fail else 0,
                    out_shardings=([leaf.sharding for leaf in written], [f.sharding for f in self.results]),
                )
                .lower(written, kept, inputs)
                .compile()
            )


class Call:
    """A compiled program with its arguments on the devices: all that can take long, or fail, is done."""

    def __init__(self, program: Program, compiled: jax.stages.Compiled, arguments: list[Any]) -> None:
        self._arguments = compiled, program.buffers(), arguments
        self._program = program

    def __call__(self) -> list[jax.Array]:
        return self._program.execute(*self._arguments)
