"""The compiler's passes, in order. The dump, the verifier, the timings and the docs all go by this list."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import workarounds
from meshloom._compiler.embeddings import in_place, lookups, shards, updates
from meshloom._compiler.lower import lowering
from meshloom._compiler.module import Module, Port
from meshloom._compiler.place import demands, experts, partials, propagation, stages
from meshloom._compiler.prepare import callbacks, products, recompute, slicing, tidy, two_steps, whole_matrices
from meshloom._compiler.report import dump, labels, notes
from meshloom._compiler.schedule import buckets, dispatch, layerwise, overlap, running_sums
from meshloom._compiler.schedule.pipeline import schedule
from meshloom._compiler.step import ShardedStep
from meshloom._compiler.verify import verify
from meshloom._graph.jaxprs import Reader
from meshloom._layout.mesh import compiling_for


class Pass(NamedTuple):
    name: str
    run: Callable[[Module], object]
    """It changes the module in place. The first line of its docstring is what the manual says of it."""
    applies: Callable[[Module], object] = lambda module: True


def _on_a_mesh(module: Module) -> bool:
    return bool(module.axes.sizes)


def _may_cut_products(module: Module) -> bool:
    return _on_a_mesh(module) and bool(module.backend.least_piece_flops or module.axes.across_hosts)


def _workaround(name: str, run: Callable[[Module], None]) -> Pass:
    return Pass(name, run, lambda module: name in module.backend.workarounds)


PASSES = [
    Pass("read", notes.note_constants),
    Pass("unchanged", tidy.return_unchanged),
    Pass("callbacks", callbacks.guard_callbacks),
    Pass("recompute", recompute.recompute, lambda module: module.options.recompute),
    Pass("look-up-first", lookups.look_up_first),
    Pass("update-rows", updates.update_rows),
    Pass("clamp-starts", slicing.clamp_starts, _on_a_mesh),
    Pass("swap-products", products.swap_products, _on_a_mesh),
    Pass("hoist-reshapes", tidy.hoist_reshapes, _on_a_mesh),
    Pass("place", propagation.place),
    Pass("whole-matrices", whole_matrices.share_out, _on_a_mesh),
    Pass("two-steps", two_steps.in_two_steps, _on_a_mesh),
    Pass("tidy", tidy.tidy, _on_a_mesh),
    Pass("place-again", propagation.place, lambda module: not module.is_placed),
    Pass("stages", stages.find_stages, _on_a_mesh),
    _workaround("as-matrices", workarounds.multiply_as_matrices),
    Pass("partial-sums", partials.carry_sums),
    Pass("add-in-shards", shards.add_rows_in_shards, _on_a_mesh),
    Pass("experts", experts.keep_rows_in_place, _on_a_mesh),
    Pass("demands", demands.find_demands),
    Pass("look-up-in-shards", shards.look_up_in_shards, _on_a_mesh),
    Pass("lower", lowering.lower),
    Pass("notes", notes.note_placements),
    Pass("layerwise", layerwise.gather_by_layer, lambda module: module.is_layerwise),
    _workaround("separate-reads", workarounds.separate_reads),
    Pass("pipeline", schedule.run_stages, _on_a_mesh),
    Pass("running-sums", running_sums.add_in_place),
    Pass("write-after-reads", in_place.write_after_reads),
    Pass("buckets", buckets.join_collectives, _on_a_mesh),
    Pass("dispatch", dispatch.dispatch_tokens, lambda module: _on_a_mesh(module) and module.backend.sends_ragged),
    Pass("overlap", overlap.overlap_products, _may_cut_products),
    _workaround("as-bits", workarounds.move_as_bits),
    Pass("labels", labels.label_collectives),
]


def shard_step(
    jaxpr: Any, axes: MeshAxes, inputs: Sequence[Port], wanted: Sequence[Port | None], **settings: Any
) -> ShardedStep:
    """The `settings` are further fields of `Module`."""
    with _without_collection(), compiling_for(axes.mesh):
        reader = Reader(axes.mesh.shape, axes.mesh.devices.flat[0].platform)
        return run_passes(ShardedStep(reader.read(jaxpr), axes, inputs, wanted, notes=reader.notes, **settings))


def run_passes(step: ShardedStep) -> ShardedStep:
    folder, verifies = os.environ.get("MESHLOOM_DUMP"), os.environ.get("MESHLOOM_VERIFY", "") not in ("", "0")
    with _without_collection(), compiling_for(step.axes.mesh):
        for number, each in enumerate(PASSES):
            started = time.perf_counter()
            if applies := each.applies(step):
                each.run(step)
                step.seconds[each.name] = time.perf_counter() - started
            if folder:
                dump.write(step, folder, f"{number:02}-{each.name}.txt")
            if verifies and applies:
                verify(step, each.name)
    del step.found
    step.notes, step.origins = list(dict.fromkeys(step.notes)), {}
    return step


@contextmanager
def _without_collection() -> Iterator[None]:
    """The passes make many objects and no garbage cycles, so full collections only make them slower than linear."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
