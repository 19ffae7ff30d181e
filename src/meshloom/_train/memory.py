"""Rough sizes of a run, and the choices that follow from them and from the chip."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from meshloom._base.text import size_text
from meshloom._cluster import exchange
from meshloom._cluster.environment import memory_bytes
from meshloom._compiler.backends import backend_of
from meshloom._layout.mesh import Mesh
from meshloom._planner.targets.measure import processes_here
from meshloom.models._registry import family_of

# The part of a device's memory that one kind of array may comfortably take.
_SHARE = 0.25
# A processor is as fast on this many bytes of activations as on more, and its memory is not ours alone.
_AMPLE_ON_CPU = 2**29
_MOST_ROWS_A_DEVICE = 64
# Of weights and gradients on a device. Each of some tens of layers then has a message that is mostly not its start.
_WORTH_HIDING = 2**31


def best_precision(came_in: str | None) -> str:
    """A processor's bfloat16 is used only for a model that came in it. Every process gets the same answer."""
    device = jax.local_devices()[0]
    has_it = backend_of(device).has_bfloat16(device) and (came_in == "bfloat16" or not backend_of(device).is_host)
    return "bfloat16" if all(exchange("bfloat16", has_it)) else "float32"


def check_host(weights: int, trained: int, frozen: int, *, is_new: bool) -> None:
    """Refuse at once what the system would kill minutes later. `frozen` is in bytes."""
    needed, present = (12 * trained + frozen) // jax.process_count(), memory_bytes()
    if needed > present:
        adapt = "train adapters with --lora, " if trained == weights and not is_new else ""
        raise MemoryError(
            f"{weights:,} weights need over {size_text(needed)}, but this machine has {size_text(present)}; "
            f"{adapt}use more machines, or a smaller model"
        )


def device_bytes(mesh: Mesh) -> int:
    devices = [device for device in mesh.devices.flat if device.process_index == jax.process_index()]
    return (devices[0].memory_stats() or {}).get("bytes_limit") or memory_bytes() // (len(devices) * processes_here())


@dataclass(frozen=True)
class Room:
    """What a device has for one kind of array. Every process gets the same answers."""

    model: Any
    mesh: Mesh
    most: float
    ample: float

    @classmethod
    def of(cls, model: Any, mesh: Mesh) -> "Room":
        most = _SHARE * min(exchange("a device's memory", device_bytes(mesh)))
        return cls(model, mesh, most, min(most, _AMPLE_ON_CPU) if backend_of(mesh.devices.flat[0]).is_host else most)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The experts' devices share the rows too, or each would do all the attention."""
        return tuple(axis for axis in ("data", "expert") if axis in self.mesh.shape)

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[axis] for axis in self.batch_axes)

    def needs_recomputation(self, rows: int, tokens: int) -> bool:
        return self._bytes(rows, tokens, remat=False) > self.most

    def prefers_recomputation(self, rows: int, tokens: int, trained: int) -> bool:
        """Microbatches need a second set of gradients, which on CPU may be larger than what they save."""
        fits = self._bytes(rows, tokens, remat=True) <= self.ample < self._bytes(rows, tokens, remat=False)
        return backend_of(self.mesh.devices.flat[0]).is_host and fits and 4 * trained > self.ample / 2

    def microbatches(self, rows: int, tokens: int) -> int:
        """The fewest that fit, so long as each has a row for every replica."""
        counts = [n for n in range(1, max(rows // self.replicas, 1) + 1) if rows % n == 0]
        return next((n for n in counts if self._bytes(rows // n, tokens, remat=False) <= self.ample), counts[-1])

    def row_counts(self, microbatches: int, tokens: int) -> range:
        """The numbers of rows that fit, and that the replicas and the microbatches share evenly."""
        unit = self.replicas * microbatches
        fitting = self.ample // max(self._bytes(self.replicas, tokens, remat=False), 1)
        return range(unit, unit * int(min(max(fitting, 1), _MOST_ROWS_A_DEVICE)) + 1, unit)

    def check_host(self, rows: int, tokens: int) -> None:
        needed = self._bytes(rows, tokens, remat=True) * self.mesh.devices.size // jax.process_count()
        if backend_of(self.mesh.devices.flat[0]).is_host and needed > memory_bytes():
            raise MemoryError(
                f"{rows * tokens:,} tokens at a time need over {size_text(needed)}, but this machine has "
                f"{size_text(memory_bytes())}; raise --microbatches, or lower --batch or --context"
            )

    def holds_gathered(self, frozen: int) -> bool:
        """Whether so many bytes of frozen weights are better not gathered again at each step."""
        return frozen <= self.most * self._model_parts

    def needs_layerwise(self, trained: int, frozen: int) -> bool:
        """Whether an accelerator lacks the room to gather all the weights at once, beside their gradients."""
        return self._gathers and not self.holds_gathered(frozen + self._with_gradients(trained))

    def prefers_layerwise(self, trained: int) -> bool:
        """Whether a stack is so large that its traffic is worth hiding. Whole, it travels before any layer can run."""
        is_large = self._with_gradients(trained) > _WORTH_HIDING * self._model_parts
        return self._gathers and getattr(self.model, "stacked", False) and is_large

    @property
    def _gathers(self) -> bool:
        shape, is_host = self.mesh.shape, backend_of(self.mesh.devices.flat[0]).is_host
        return not is_host and self.replicas * shape.get("seq", 1) > 1 and shape.get("stage", 1) == 1

    @property
    def _model_parts(self) -> int:
        return math.prod(self.mesh.shape.get(axis, 1) for axis in ("model", "expert", "stage"))

    def _with_gradients(self, trained: int) -> int:
        return (jnp.dtype(getattr(self.model, "compute_dtype", "float32")).itemsize + 4) * trained

    def _bytes(self, rows: int, tokens: int, *, remat: bool) -> int:
        """Of the activations on one device."""
        model = self.model
        if (family := family_of(model)) is None:
            return 0
        a_layer = family.kept_values(model, tokens)
        kept = model.layers * model.width + a_layer if remat else model.layers * a_layer
        # As little as a sixteenth of the logits is alive at a time.
        a_token = jnp.dtype(model.compute_dtype).itemsize * kept + 4 * model.vocabulary // 16
        return -(-rows // self.replicas) * tokens * a_token * self.replicas // self.mesh.devices.size
