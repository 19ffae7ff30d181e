"""Run a step on the mesh and on one device, and say whether they agree."""

from dataclasses import dataclass

import jax

from meshloom import _cluster
from meshloom._base.paths import flatten_with_paths, quoted
from meshloom._base.text import size_text, some_text
from meshloom._cluster.environment import memory_bytes
from meshloom._compiler.backends import backend_of
from meshloom._feeds.batches import Batch
from meshloom._graph import jaxprs
from meshloom._graph.graph import Graph
from meshloom._graph.nans import find_origin
from meshloom._layout.formats import spans_hosts, to_bits
from meshloom._layout.mesh import on_no_mesh
from meshloom._loop.differences import difference, has_nan
from meshloom._loop.divergence import first_divergence
from meshloom._loop.rounding import Reference
from meshloom._loop.steps import Steps
from meshloom._state.program import Program

_LEAVES_SHOWN = 5
_SAMPLES = 4


@dataclass(frozen=True, repr=False)
class Check:
    """What `Loop.check` found. It prints as a few lines, and is true if it is `ok`.

    Example:
        ```python
        import jax.numpy as jnp
        import numpy as np
        import meshloom as ml

        report = ml.Loop(lambda w, x: (w, jnp.log(x).mean()), 0.0).check(-np.ones(8))
        assert not report.ok and "log" in str(report)
        ```
    """

    ok: bool
    """Whether the mesh gave one device's state and metrics, and no NaN."""
    _text: str

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._text


def check(steps: Steps, batch: Batch) -> Check:
    program = steps.program
    with jax.debug_nans(False), jax.debug_infs(False):
        with _cluster.compiling(), on_no_mesh():
            platform = program.mesh.devices.flat[0].platform
            graph = jaxprs.Reader(platform=platform).read(program.traced.jaxpr)
            reference = Reference(graph, platform)
            _check_room(reference, graph, program)
        call = steps.prepare(batch, donate=False)
        written, results = call.run()
        inputs = call.on_one_device()
        positions = [*program.written, *range(len(program.cells), len(graph.outputs))]
        ours = {i: program.step.outputs[i].format.get(x) for i, x in zip(positions, [*written, *results], strict=True)}
        with _cluster.compiling(), on_no_mesh():
            theirs, names = reference.run(*inputs), _names(program)
            before = dict(enumerate(inputs[: len(program.cells)]))
            suspects = [i for i in positions if difference(ours[i], theirs[i], (), before.get(i)).text]
            runs = reference.samples(inputs, _SAMPLES) if suspects else ()
            samples = [jax.device_get({i: to_bits(run[i]) for i in suspects}) for run in runs]
            judged = {
                i: difference(ours[i], theirs[i], [x[i] for x in samples], before.get(i), is_coarse=reference.is_coarse)
                for i in suspects
            }
            found = {names[i]: each.text for i, each in judged.items() if each.text}
            noisy = [i for i, each in judged.items() if each.is_blurred]
            spoiled = [names[i] for i in positions if has_nan(theirs[i])]
            origin = find_origin(graph, inputs, [port.describe() for port in program.ports]) if spoiled else None
        # Every process has to take part in the search, whichever of them saw the difference.
        differs = any(_cluster.exchange("check", bool(found))) if spans_hosts(program.mesh) else bool(found)
        lines = []
        if spoiled:
            where = some_text(spoiled, _LEAVES_SHOWN)
            lines.append(f"NaN appears in {where}, on one device too. It comes from {origin or 'the step'}.")
        if differs:
            where = some_text(list(found), _LEAVES_SHOWN) or "the view of another process"
            lines += [f"The mesh and one device differ in {where}."]
            lines += [f"  {name}: {text}" for name, text in list(found.items())[:_LEAVES_SHOWN]]
            lines.append(first_divergence(call, inputs))
    leaves, metrics = len(program.written), len(results) - 1
    agreed = (
        f"The mesh and one device agree on {leaves} changed {'leaf' if leaves == 1 else 'leaves'} "
        f"and {metrics} {'metric' if metrics == 1 else 'metrics'}."
    )
    unchecked = (
        f"Rounding decides {some_text([names[i] for i in noisy], _LEAVES_SHOWN)}, as when a true gradient is zero: "
        "one device's own result moves so far with other rounding errors that an error of a tenth would not show."
    )
    return Check(not lines, "\n".join([*(lines or [agreed]), *[unchecked] * bool(noisy)]))


def _check_room(reference: Reference, graph: Graph, program: Program) -> None:
    """Raises before anything is allocated if the device could not hold it."""
    device = program.mesh.local_devices[0]
    sharding = jax.sharding.make_single_device_sharding(device)
    inputs = [jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding) for value in graph.inputs]
    room = (device.memory_stats() or {}).get("bytes_limit") or memory_bytes()
    # The device holds its tiles of the state as well, before and after the step. CPU devices share one memory.
    sharers = len(program.mesh.local_devices) if backend_of(device).is_host else 1
    tiles = 2 * sharers * sum(format.device_bytes for format in program.formats)
    needed = tiles + sum(value.nbytes for value in (*graph.inputs, *graph.outputs))
    if needed <= room:
        try:
            memory = reference.run.lower(*inputs).compile().memory_analysis()
            needed = tiles + (backend_of(device).peak_bytes(memory) if memory else 0)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            needed = room + 1
    if needed > room:
        raise MemoryError(
            f"check runs the whole step on one device, which takes at least {size_text(needed)}, but a device has "
            f"{size_text(room)}. Check a smaller batch or a smaller model on the same mesh."
        )


def _names(program: Program) -> list[str]:
    metrics = flatten_with_paths(program.traced.results[0])[0]
    state = [quoted(port.leaf or "", "state") for port in program.ports[: len(program.cells)]]
    return [*state, *(f"metric {path!r}" if path else "the metric" for path in metrics), "the end of the step"]
