"""Compile a traced function for a mesh, donate the cells that it writes, and commit their successors."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import xxhash

from meshloom import _cluster
from meshloom._base.paths import WHOLE_STATE
from meshloom._cluster.recovery.programs import KeptProgram
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import backend_of
from meshloom._compiler.driver import shard_step
from meshloom._compiler.module import Port
from meshloom._graph import jaxprs
from meshloom._graph.fingerprint import fingerprint
from meshloom._graph.nans import find_origin
from meshloom._layout.formats import Format
from meshloom._layout.mesh import compiling_for
from meshloom._state import agreement
from meshloom._state.cell import create
from meshloom._state.scope import Traced

Body = Callable[[list[Any], list[Any], list[Any]], tuple[list[Any], list[Any]]]
"""From the buffers that are written, those that are only read, and the arguments, to the first and the results."""


@dataclass(frozen=True)
class Executable:
    program: KeptProgram
    jitted: Callable[..., Any] | None
    """To call in its place, where JAX refuses one that was compiled ahead of time."""

    @property
    def compiled(self) -> jax.stages.Compiled:
        return self.program.compiled()


class Program:
    """Reads and writes the cells of `traced`, and returns its flat results."""

    def __init__(
        self,
        traced: Traced,
        axes: MeshAxes,
        state: Sequence[Port],
        arguments: Sequence[Port],
        *,
        whole_results: bool = True,
        **settings: Any,
    ) -> None:
        """Without `whole_results`, each stays where it is computed. The `settings` are the compiler's."""
        self.traced, self.cells, self.mesh = traced, traced.cells, axes.mesh
        self.ports = [*state, *arguments]
        self.formats, self.inputs = ([port.format for port in ports] for ports in (state, arguments))
        whole = [
            Port(Format.whole(x.shape, x.dtype, self.mesh)) if whole_results else None
            for x in jax.tree.leaves(traced.results)
        ]
        self.step = shard_step(traced.jaxpr, axes, self.ports, [*state, *whole], **settings)
        self.results = [port.format for port in self.step.outputs[len(state) :]]
        self.written = [i for i in range(len(state)) if i not in self.step.unchanged]
        self.kept = [i for i in range(len(state)) if i in self.step.unchanged]
        self._executables: dict[tuple[str, bool], Executable] = {}
        self._is_shared = axes.across_hosts
        self._agreed, self._fingerprint = False, ""

    def once(self, written: list[Any], kept: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        """The `Body` of one call."""
        state = dict(zip([*self.written, *self.kept], [*written, *kept], strict=True))
        buffers = self.step(*(state[i] for i in range(len(state))), *inputs)
        return [buffers[i] for i in self.written], buffers[len(state) :]

    def executable(
        self, body: Body | None = None, inputs: Sequence[Format] | None = None, *, donate: bool = True
    ) -> Executable:
        """`once`, or a body that calls it on other `inputs`, compiled at its first use."""
        # Python code in the step may raise after a donated state has been overwritten, and so may a search for NaN.
        donate = donate and not self.step.calls_host and not is_debugging()
        key = (body or self.once).__name__, donate
        if key not in self._executables:
            self._executables[key] = self._compile(body or self.once, self.inputs if inputs is None else inputs, donate)
        return self._executables[key]

    def has_compiled(self, body: Body) -> bool:
        return any(name == body.__name__ for name, _ in self._executables)

    def prepare(self, executable: Executable, arguments: list[Any]) -> "Invocation":
        """Put the state in this program's formats. All processes must have the same program and variables."""
        if not self._agreed:
            self._check_processes()
        compiled = executable.program.runnable()
        if any(cell.pending for cell in self.cells):
            for cell, format in zip(self.cells, self.formats, strict=True):
                cell.request(format)
            create(self.cells)
        state = [cell.buffer(format) for cell, format in zip(self.cells, self.formats, strict=True)]
        if self._is_shared and (not self._agreed or any(cell.unchecked for cell in self.cells)):
            agreement.check_variables(self.cells, [port.leaf or WHOLE_STATE for port in self.ports])
        self._agreed = True
        return Invocation(self, executable.jitted or compiled, state, arguments)

    def check_choice(self) -> None:
        """Raise unless all processes are about to run this program, of those that they have agreed on."""
        if self._is_shared and self._agreed:
            _cluster.agree("program", {"the function that is called": self._fingerprint})

    def _check_processes(self) -> None:
        if jax.process_count() == 1:
            _cluster.agree("program", {})  # This catches a launched script that never joined the others.
        elif self._is_shared:
            with _cluster.compiling():
                graph = jaxprs.Reader(to_run=False).read(self.traced.jaxpr)
                self._fingerprint = fingerprint(graph)
            ports = [f"{p.leaf} {p.format.dtype}{list(p.format.shape)} on {p.format.spec}" for p in self.ports]
            facts = {
                "the mesh": [list(self.mesh.shape.items()), [device.id for device in self.mesh.devices.flat]],
                "the structure of the state": ports[: len(self.cells)],
                "the layout of the batch": ports[len(self.cells) :],
            }
            agreement.check_program(graph, facts)
            lowered = [(node.name, [value.shape for value in node.outputs]) for node in self.step.graph.walk()]
            _cluster.agree("program", {"how the program is split": xxhash.xxh3_64_hexdigest(repr(lowered).encode())})

    def _compile(self, body: Body, inputs: Sequence[Format], donate: bool) -> Executable:
        written, kept = ([self.formats[i] for i in group] for group in (self.written, self.kept))

        def run(*groups: list[Any]) -> Any:
            # XLA returns a result to the host's memory by itself, as `out_shardings` asks.
            return body(
                *(list(map(Format.on_devices, *pair)) for pair in zip((written, kept, inputs), groups, strict=True))
            )

        shardings = [format.sharding for format in written], [format.sharding for format in self.results]
        device = self.mesh.devices.flat[0]
        options = compiler_options(device.platform, is_absent=device not in jax.devices())
        jitted = jax.jit(run, donate_argnums=0 if donate else (), out_shardings=shardings, compiler_options=options)
        with _cluster.compiling(), compiling_for(self.mesh):
            lowered = jitted.lower(*([format.stored for format in group] for group in (written, kept, inputs)))
        # JAX 0.10 refuses arguments narrower than a byte in a program that was compiled ahead of time.
        is_narrow = any(jax.dtypes.itemsize_bits(format.bits.dtype) < 8 for format in (*self.formats, *inputs))
        program = KeptProgram(lowered, self.mesh.devices.flat, calls_host=self.step.calls_host)
        return Executable(program, jitted if is_narrow else None)


@dataclass(frozen=True)
class Invocation:
    """A compiled program with its arguments on the devices: all that can take long, or fail, is done."""

    program: Program
    call: Callable[..., Any]
    state: list[jax.Array]
    arguments: list[Any]

    def __call__(self) -> list[jax.Array]:
        """Run it, commit what it wrote, and return the results."""
        program = self.program
        if is_debugging():
            written, results = self._run_and_search()
        else:
            written, results = self.run()
        for i, buffer in zip(program.written, written, strict=True):
            program.cells[i].commit(buffer, program.formats[i])
        return results

    def run(self) -> tuple[list[jax.Array], list[jax.Array]]:
        """What it writes, and its results, with nothing committed."""
        program, state = self.program, self.state
        outputs = self.call([state[i] for i in program.written], [state[i] for i in program.kept], self.arguments)
        if program.step.calls_host:
            program.step.finish(outputs)
        return outputs

    def on_one_device(self) -> list[Any]:
        """The state and the arguments, whole. On several hosts every process must call this."""
        buffers = zip(self.program.ports, [*self.state, *self.arguments], strict=True)
        return [jax.device_put(port.format.get(buffer), self.program.mesh.local_devices[0]) for port, buffer in buffers]

    def _run_and_search(self) -> tuple[list[jax.Array], list[jax.Array]]:
        searches = _searches()
        with jax.debug_nans(False), jax.debug_infs(False):
            written, results = self.run()
            floats = [buffer for buffer in (*written, *results) if jnp.issubdtype(buffer.dtype, jnp.inexact)]
            for kind, is_bad in searches:
                if any(is_bad(buffer).any() for buffer in floats):
                    graph = jaxprs.Reader().read(self.program.traced.jaxpr)
                    names = [port.describe() for port in self.program.ports]
                    origin = find_origin(graph, self.on_one_device(), names, is_bad) or "the step, on the mesh only"
                    raise FloatingPointError(f"invalid value ({kind}) encountered in {origin}. The state is as it was.")
        return written, results


def compiler_options(platform: str, *, is_absent: bool = False) -> dict[str, object]:
    """Meshloom's own, less any that the user has set in `XLA_FLAGS`. An absent device is one that a plan is for."""
    flags, backend = os.environ.get("XLA_FLAGS", ""), backend_of(platform)
    options = {**backend.options, **(backend.options_if_absent if is_absent else {})}
    return {name: value for name, value in options.items() if name not in flags}


def is_debugging() -> bool:
    """Whether JAX has been told to stop at the first NaN or infinity."""
    return bool(_searches())


def _searches() -> list[tuple[str, Callable[[Any], Any]]]:
    kinds = ("nan", jnp.isnan), ("inf", jnp.isinf)
    return [(kind, is_bad) for kind, is_bad in kinds if getattr(jax.config, f"jax_debug_{kind}s")]
