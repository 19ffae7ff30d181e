"""Where the time and the memory of a plan's candidates go, as tables and as a picture."""

from collections import Counter
from collections.abc import Sequence

from meshloom._base.axes import axes_text
from meshloom._base.page import Chart, Table, charts_svg
from meshloom._base.text import size_text
from meshloom._planner.result.candidate import Candidate
from meshloom._planner.targets.chips import Chip

_TIMES = ("arithmetic", "communication", "bubble")
_SIZES = ("state", "weights and gradients", "activations")


def ranking(candidates: Sequence[Candidate]) -> Table:
    header = ("", "mesh", "update", "microbatches", "recompute", "peak", "fits", "step (estimate)", "step (measured)")
    rows = [
        (
            str(rank),
            axes_text(x.mesh),
            _update(x),
            str(x.microbatches or "-"),
            x.recompute or "-",
            size_text(x.peak_bytes),
            "yes" if x.fits else f"no, by {size_text(x.excess_bytes)}",
            _milliseconds(x.estimated_step_seconds),
            _milliseconds(x.measured_step_seconds),
        )
        for rank, x in enumerate(candidates, 1)
    ]
    is_timed = any(x.measured_step_seconds for x in candidates)
    return [row if is_timed else row[:-1] for row in (header, *rows)]


def reasons(candidates: Sequence[Candidate]) -> Table:
    rows = [
        (str(rank), *map(_milliseconds, _times(x)), *("-" if n is None else size_text(n) for n in _sizes(x)), _sent(x))
        for rank, x in enumerate(candidates, 1)
    ]
    return [("", *_TIMES, *_SIZES, "collectives"), *rows]


def picture(candidates: Sequence[Candidate], chip: Chip) -> str:
    """A candidate that was saved without the parts has a bar of one piece."""
    names = [f"{rank} {axes_text(x.mesh)}, {_update(x)}" for rank, x in enumerate(candidates, 1)]
    if any(None in (*_times(x), *_sizes(x)) for x in candidates):
        parts = ("in all",), ("in all",)
        times, sizes = [[x.estimated_step_seconds] for x in candidates], [[float(x.peak_bytes)] for x in candidates]
    else:
        parts = _TIMES, _SIZES  # type: ignore[assignment]
        times, sizes = ([[n or 0 for n in read(x)] for x in candidates] for read in (_times, _sizes))
    memory = f"Peak memory, of a device's {size_text(chip.memory_bytes)}"
    return charts_svg(
        Chart("Estimated time of a step", parts[0], list(zip(names, times, strict=True)), _milliseconds),
        Chart(memory, parts[1], list(zip(names, sizes, strict=True)), size_text, chip.memory_bytes),
    )


def figures(chip: Chip) -> str:
    network = f", the network {chip.network_bandwidth / 1e9:.3g} GB/s" if chip.network_bandwidth else ""
    return (
        f"A device: {size_text(chip.memory_bytes)}, {chip.flops / 1e12:.4g} TFLOP/s, memory "
        f"{chip.memory_bandwidth / 1e9:.4g} GB/s, a link {chip.link_bandwidth / 1e9:.3g} GB/s{network} ({chip.source})."
    )


def _times(x: Candidate) -> Sequence[float | None]:
    return x.arithmetic_seconds, x.communication_seconds, x.bubble_seconds


def _sizes(x: Candidate) -> Sequence[float | None]:
    return x.state_bytes, x.gathered_bytes, x.activation_bytes


def _update(x: Candidate) -> str:
    rounds = f", interleave {x.interleave}" * bool(x.interleave and "stage" in x.mesh)
    on_host = f", {size_text(x.host_bytes)} on the host" * bool(x.host_bytes)
    return x.update + ", frozen gathered" * (x.frozen == "gathered") + on_host + rounds


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.2f} ms"


def _sent(x: Candidate) -> str:
    if x.collectives is None:
        return "(the compiler refused it)"
    sent = Counter[str]()
    for collective in x.collectives:
        sent[collective.kind] += collective.bytes * collective.count
    return ", ".join(f"{kind} {size_text(size)}" for kind, size in sent.most_common()) or "none"
