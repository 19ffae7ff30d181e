"""Time the job's own devices. Every process must take part, and all get the same figures."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from meshloom import _cluster
from meshloom._cluster.environment import core_count, machine, memory_bytes
from meshloom._compiler.axes import MeshAxes
from meshloom._compiler.backends import backend_of
from meshloom._compiler.place.reshard import Move
from meshloom._layout.mesh import auto_mesh
from meshloom._layout.transfer import place
from meshloom._planner.cost.network import hops_and_bytes
from meshloom._planner.targets.chips import Chip, Rates
from meshloom._planner.targets.tpus import TPUS, generation_of, share_of_chip
from meshloom._state.program import Program

LAUNCH_SECONDS = 2e-6
"""Assumed, for any device."""
TO_HOST = 16e9
"""Assumed, for an accelerator."""

_MOST_ROUNDS, _SECONDS = 9, 2.0
_CHAIN = 8
_LAYER = 256, 512, 1024
"""Rows, inputs and outputs."""
_STREAMS, _STREAM_ELEMENTS, _MESSAGE_ELEMENTS = 4, 2**20, 2**20
_BURST_ELEMENTS, _PAUSE_SECONDS = 2**18, 0.02
_IDS, _ROW_WIDTHS, _TABLE_ELEMENTS = 2**15, (8, 128), 2**26
_DTYPES = {4: np.float32, 2: jnp.bfloat16}
_TRIALS = {"exchange": ["exchange"], "all_reduce": ["all_reduce"], "halves": ["reduce_scatter", "all_gather"]}

Run = Callable[[], Any]


@cache
def measure(devices: tuple[jax.Device, ...]) -> Rates:
    """All devices work at once, since those of a CPU share its cores, and those of a host its network."""
    island_of, is_cpu = backend_of(devices[0]).island_of, backend_of(devices[0]).is_host
    islands = len(set(map(island_of, devices)))
    inside = len(devices) // islands
    ordered = np.array(sorted(devices, key=island_of)[: islands * inside]).reshape(islands, inside)
    bench = _Bench(auto_mesh(ordered, ("far", "near")), 1 if is_cpu else 8)
    times = _take_turns(bench.runs())
    # Other work on the machine only ever adds to a time.
    seconds = {name: sorted(each)[len(each) // 4] for name, each in times.items()}

    bandwidth = bench.stream_bytes / seconds["stream"]
    flops = {}
    for width in _DTYPES:
        # On a CPU the traffic of a product is priced apart.
        taken, traffic = seconds[f"layer {width}"], width * bench.layer_elements / bandwidth * is_cpu
        flops[width] = bench.layer_flops / max(taken - traffic, taken / 2)
    links: dict[str, tuple[float, float]] = {}
    shares: dict[tuple[str, bool], float] = {}
    for axis, count in bench.axes.sizes.items():
        hop, rates = min(times[f"{axis} chain"]) / _CHAIN, dict[str, float]()
        for trial, kinds in _TRIALS.items():
            hops, sent = map(
                sum, zip(*(hops_and_bytes(kind, count, 4 * bench.message(axis)) for kind in kinds), strict=True)
            )
            taken = seconds[f"{axis} {trial}"] / 2
            rates |= dict.fromkeys(kinds, sent / max(taken - hops * hop, taken / 2))
        rates["all_to_all"] = rates["all_gather"]
        links[axis] = rates["exchange"], hop
        shares |= {(kind, axis == "far"): rate / rates["exchange"] for kind, rate in rates.items()}
    rate, hop = links.get("near") or links.get("far") or (bandwidth, 0)
    far_rate, far_hop = links.get("far", (None, None))
    memory = min(_cluster.exchange("a device's memory", _memory(devices) // (processes_here() if is_cpu else 1)))
    to_host = None if is_cpu else TO_HOST
    chip = Chip(memory, flops[4 if is_cpu else 2], bandwidth, rate, hop, "measured", far_rate)
    burst = 4 * _BURST_ELEMENTS / links["far"][0] - seconds["burst"] if "far" in links else 0
    return Rates(chip, flops, LAUNCH_SECONDS, shares, max(0, burst), far_hop, to_host)


@cache
def measure_jumps(devices: tuple[jax.Device, ...]) -> tuple[float, float, float]:
    """`Rates.jump_seconds`. It takes some memory, and so is only for a step that has large tables."""
    bench = _Bench(auto_mesh(np.array(devices), ("near",)), 1)
    seconds = {name: statistics.median(each) for name, each in _take_turns(bench.jumps()).items()}
    narrow, wide = (seconds[f"rows {width}"] / (2 * _IDS) for width in _ROW_WIDTHS)
    for_a_byte = max(0, wide - narrow) / (4 * (_ROW_WIDTHS[1] - _ROW_WIDTHS[0]))
    return seconds["sort"] / (2 * _IDS * math.log2(_IDS)), narrow - 4 * _ROW_WIDTHS[0] * for_a_byte, for_a_byte


def assume(devices: Sequence[jax.Device]) -> Chip:
    """Typical figures, for a process that plans without the others."""
    if not backend_of(devices[0]).is_host:
        known = generation_of(devices[0]) in TPUS
        return share_of_chip(devices) if known else Chip(_memory(devices), 200e12, 2e12, 100e9, 2e-6, "assumed")
    share = core_count() / jax.local_device_count()
    return Chip(_memory(devices), 60e9 * share, 8e9 * share, 1e9 * min(share, 1), 1e-5 / min(share, 1), "assumed")


def time_step(program: Program, batch: Sequence[Any]) -> float:
    """Seconds a step, on a state of zeros that is its own. So are those leaves of the batch that are only shapes."""
    if program.step.calls_host:
        raise ValueError("timed=True would run the step's callbacks on a state of zeros. Plan without it.")

    def zeros(formats: Sequence[Any]) -> list[jax.Array]:
        stored = [format.stored for format in formats]
        shardings = [like.sharding for like in stored]
        return jax.jit(lambda: [jnp.zeros(like.shape, like.dtype) for like in stored], out_shardings=shardings)()

    written, kept = (zeros([program.formats[i] for i in group]) for group in (program.written, program.kept))
    inputs = [
        zeros([format])[0] if isinstance(leaf, jax.ShapeDtypeStruct) else place(leaf, format, copy=False)
        for leaf, format in zip(batch, program.inputs, strict=True)
    ]

    def step() -> Any:
        written[:], results = program.executable().compiled(written, kept, inputs)
        return written, results

    return statistics.median(_take_turns({"step": step})["step"])


def processes_here() -> int:
    """How many of the job's share this machine's memory."""
    return _cluster.exchange("machines", machine()).count(machine())


def slowest(seconds: float) -> float:
    return max(_cluster.exchange("a time", seconds))


def _take_turns(runs: Mapping[str, Run]) -> dict[str, list[float]]:
    """The slowest process's times, after a warm-up. Taking turns spreads a slow spell of the machine over all."""

    def once(run: Run) -> float:
        started = time.perf_counter()
        jax.block_until_ready(run())
        return time.perf_counter() - started

    for run in runs.values():
        once(run)
    slowest(0)
    rounds: list[list[float]] = []
    while len(rounds) < 2 or (len(rounds) < _MOST_ROUNDS and np.sum(rounds) < _SECONDS):
        time.sleep(_PAUSE_SECONDS)
        rounds.append(np.max(_cluster.exchange("times", list(map(once, runs.values()))), axis=0).tolist())
    return dict(zip(runs, np.transpose(rounds).tolist(), strict=True))


def _memory(devices: Sequence[jax.Device]) -> int:
    if backend_of(devices[0]).is_host:
        return memory_bytes() // jax.local_device_count()
    return min(device.memory_stats()["bytes_limit"] for device in jax.local_devices())


class _Bench:
    """`scale` is how much longer the sides of the arrays are than for a CPU."""

    def __init__(self, mesh: jax.sharding.Mesh, scale: int) -> None:
        self._mesh, self._scale = mesh, scale
        self.axes = MeshAxes.of(mesh, mesh.axis_names)
        rows, inner, columns = self._layer = [size * scale for size in _LAYER]
        self.layer_flops = 3 * 2 * rows * inner * columns
        self.layer_elements = 3 * (rows * inner + inner * columns + rows * columns)
        self.stream_bytes = 2 * 4 * _STREAMS * _STREAM_ELEMENTS * scale**2

    def message(self, axis: str) -> int:
        """The elements of an array that is sent along it."""
        count = self.axes.sizes[axis]
        return _MESSAGE_ELEMENTS * self._scale**2 // count * count

    def runs(self) -> dict[str, Run]:
        def layer(x: jax.Array, weight: jax.Array) -> list[jax.Array]:
            y = x @ weight
            # Not `x.T`: a CPU's kernel for that can be slow, and then the compiler steers round it.
            return [jnp.clip(new, 1e-3, 1e-2) for new in (y @ weight.T, x.reshape(x.shape[::-1]) @ y)]

        streams = [(_STREAM_ELEMENTS * self._scale**2,)] * _STREAMS
        runs = {}
        if "far" in self.axes.sizes:
            # First, and so just after the pause between two rounds.
            runs["burst"] = self._on_tiles(partial(self._send, "far", ["exchange"]), np.float32, (_BURST_ELEMENTS,))
        runs["stream"] = self._on_tiles(lambda *xs: [0.5 * x + 1e-3 for x in xs], np.float32, *streams)
        for width, dtype in _DTYPES.items():
            runs[f"layer {width}"] = self._on_tiles(layer, dtype, self._layer[:2], self._layer[1:])
        for axis in self.axes.sizes:
            runs[f"{axis} chain"] = self._on_tiles(partial(self._send, axis, ["exchange"] * _CHAIN), np.float32, (8,))
            for trial, kinds in _TRIALS.items():
                send = partial(self._send, axis, kinds * 2)
                runs[f"{axis} {trial}"] = self._on_tiles(send, np.float32, (self.message(axis),))
        return runs

    def jumps(self) -> dict[str, Run]:
        def scattered(seed: jax.Array, count: int) -> jax.Array:
            bits = (jnp.arange(_IDS, dtype=np.uint32) + _IDS * seed.astype(np.uint32)) * np.uint32(0x9E3779B9)
            return (bits ^ bits >> 15) % count

        def update(table: jax.Array, seed: jax.Array) -> list[jax.Array]:
            ids = scattered(seed, len(table))
            return [table.at[ids].set(table[ids] + 1), seed + 1]

        elements = _TABLE_ELEMENTS // jax.local_device_count()
        runs = {f"rows {n}": self._on_tiles(update, np.int32, (elements // n, n), (1,)) for n in _ROW_WIDTHS}
        return runs | {
            "sort": self._on_tiles(lambda x: [lax.sort(scattered(x[0], 2**30), is_stable=False)], np.uint32, (_IDS,))
        }

    def _send(self, axis: str, kinds: Sequence[str], array: jax.Array) -> list[jax.Array]:
        """By the compiler's own collectives, one after another."""
        count, group = self.axes.sizes[axis], backend_of(self._mesh.devices.flat[0]).group(self.axes, (axis,))
        for kind in kinds:
            if kind == "exchange":
                array = group.pass_round(1, array)
            else:
                length = {"reduce_scatter": len(array) // count, "all_gather": len(array) * count}.get(kind, len(array))
                move = Move(kind, (axis,), count, array.shape, (length,), wire=array.dtype)
                (array,) = group.send([move], array)
                array = array if kind == "all_gather" else array / count
        return [array]

    def _on_tiles(self, fn: Callable[..., Any], dtype: Any, *tiles: Sequence[int]) -> Run:
        """For a function from tiles to the same shapes, which take their place, as a step's state does."""
        spec = PartitionSpec(self._mesh.axis_names)
        sharding = NamedSharding(self._mesh, spec)

        def filled(tile: Sequence[int]) -> jax.Array:
            shape = tile[0] * self._mesh.size, *tile[1:]
            return jax.make_array_from_callback(shape, sharding, lambda index: np.full(tile, 1e-3, dtype))

        arrays = list(map(filled, tiles))
        mapped = jax.shard_map(fn, mesh=self._mesh, in_specs=spec, out_specs=spec, check_vma=False)
        jitted = jax.jit(lambda arrays: mapped(*arrays), donate_argnums=0)

        def run() -> list[jax.Array]:
            arrays[:] = jitted(arrays)
            return arrays

        return run
