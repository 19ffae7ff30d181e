"""Go from way to neighbouring way by their prices, and compile the best few."""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import jax

from meshloom._base.paths import WHOLE_STATE
from meshloom._base.text import size_text
from meshloom._loop.explain import Report
from meshloom._planner.cost.estimate import Price
from meshloom._planner.result.candidate import Candidate, LargeArray, candidate_of
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.space import Space, Way
from meshloom._planner.targets.chips import Rates
from meshloom._planner.targets.gpus import PINNED_VARIABLE
from meshloom._planner.targets.measure import slowest, time_step
from meshloom._planner.targets.tpus import CLOCKS, count_cycles, generation_of, read_refusal

# The effort is counted in operations lowered, and not in seconds, so that a plan does not depend on the machine's load.
_OPERATIONS, _FEWEST_WAYS, _MOST_WAYS = 60_000, 12, 90
_FIRST_PART = 1 / 5
"""Of that effort, after which the first estimates are told."""
_FAR = 1.5
"""The best way of each kind has its neighbours tried, unless it takes this many times as long as the best of all."""
# How many more candidates than were asked for to compile while none has fitted.
_RETRIES = 3
# What XLA fails on this often lies in the step, and not in a way to run it.
_MOST_FAILURES = 4
_ESTIMATES_SHOWN, _LARGEST_SHOWN = 3, 8
_HOST_IGNORED = (
    "With no GPU here, JAX compiles as if all the state were on the device. The peak is its figure, less what is kept "
    "on the host, and with room for one such leaf to come and one to go."
)


@dataclass(frozen=True)
class Effort:
    compiles: int
    seconds: float
    is_firm: bool
    """Whether `seconds` holds even while nothing fits."""
    timed: bool
    is_shared: bool
    """Whether all the job's processes are searching, and must decide alike."""


class Search:
    def __init__(
        self, problem: Problem, space: Space, rates: Rates, host_room: float, effort: Effort, say: Callable[[str], None]
    ) -> None:
        self._problem, self._space, self._rates, self._effort, self._say = problem, space, rates, effort, say
        self._room, self._started = rates.chip.memory_bytes, time.monotonic()
        self._host_room = host_room
        self._most = min(max(_OPERATIONS // (problem.operations or 1), _FEWEST_WAYS), _MOST_WAYS)
        self.prices: dict[Way, Price] = {}
        self._compiled: dict[Way, Candidate] = {}
        self._errors: dict[Way, Exception] = {}
        self._notes: dict[Way, list[str]] = {}
        self._scale = 1.0
        """The compiler's working memory over the estimated, when last seen."""
        self._clock: float | None = None
        self._told: list[Way] = []
        self._longest, self._is_cut_short, self._failures = 0.0, False, 0

    def run(self) -> list[tuple[Way, Candidate]]:
        """Those that fit by time, then the others by how far they are from it."""
        wanted = self._effort.compiles
        self._explore(math.ceil(self._most * _FIRST_PART))
        while len(self._compiled) < wanted + _RETRIES and not (self._has_fitted and len(self._compiled) >= wanted):
            self._explore(max(self._most + _RETRIES * len(self._compiled), 4 * wanted))
            if self._failures >= _MOST_FAILURES or (way := self._most_promising()) is None or not self._has_time():
                break
            self._compile(way)
        plain = self._space.data_parallel()
        if plain and plain not in self._compiled and plain not in self._errors and self._has_time():
            self._estimate(plain)
            # The GPU compiler would not refuse such a program, but spend its time complaining.
            is_hopeless = self._space.platform == "gpu" and self._compiled and plain in self.prices
            if is_hopeless and (state := self.prices[plain].state_bytes) > self._room:
                self._errors[plain] = ValueError(f"its state alone takes {size_text(state)} a device.")
            elif plain in self.prices:
                self._compile(plain)
        if not self._compiled:
            cause = next(iter(self._errors.values()))
            raise ValueError("\n".join(["No candidate compiles.", *self._left_out()])) from cause
        ranked = self._compiled.items()
        return sorted(
            ranked, key=lambda x: (x[1].excess_bytes, x[1].measured_step_seconds or x[1].estimated_step_seconds)
        )

    def notes(self, best: Way) -> list[str]:
        more = f"Compiling is slow, so the search stopped after {self._effort.seconds:g} s. For more, raise time_limit."
        notes = [*self._notes.get(best, ()), *self._left_out(), *[more] * self._is_cut_short]
        if self._host_excess(best):
            notes.insert(0, _host_is_full(self.prices[best].host_bytes, self._host_room, self._space.platform))
        return notes

    def largest_arrays(self, way: Way) -> list[LargeArray]:
        leaves = self._problem.leaves_under(self._space.strategy(way))
        arrays = [LargeArray(x.path or WHOLE_STATE, x.shape, x.dtype, x.device_bytes) for x in leaves if not x.on_host]
        arrays += [
            LargeArray(f"(a tile from {op})", v.shape, str(v.dtype), v.nbytes) for op, v in self.prices[way].largest
        ]
        return sorted(arrays, key=lambda array: -array.device_bytes)[:_LARGEST_SHOWN]

    @property
    def _has_fitted(self) -> bool:
        return any(candidate.fits for candidate in self._compiled.values())

    def _left_out(self) -> list[str]:
        """One line for each cause."""
        causes = {_cause(error): way for way, error in reversed(self._errors.items())}
        return [f"Left out {way}: {cause}" for cause, way in reversed(causes.items())][:_LARGEST_SHOWN]

    def _elapsed(self, more: float = 0) -> float:
        seconds = time.monotonic() - self._started + more
        return slowest(seconds) if self._effort.is_shared else seconds

    def _has_time(self) -> bool:
        """For one more compilation as long as the longest so far."""
        may_stop = self._has_fitted or (self._effort.is_firm and self._compiled)
        self._is_cut_short |= bool(may_stop) and self._elapsed(self._longest) > self._effort.seconds
        return not self._is_cut_short

    def _excess(self, way: Way) -> float:
        if way in self._compiled:
            return self._compiled[way].excess_bytes
        each = self.prices[way]
        return max(0, each.state_bytes + each.working_bytes * self._scale - self._room) + self._host_excess(way)

    def _host_excess(self, way: Way) -> int:
        return math.ceil(max(0, self.prices[way].host_bytes - self._host_room))

    def _ranked(self) -> list[Way]:
        ways = (way for way in self.prices if way not in self._errors)
        return sorted(ways, key=lambda way: (self._excess(way), self.prices[way].seconds))

    def _explore(self, most: int) -> None:
        while len(self.prices.keys() | self._errors.keys()) < most and (way := self._next()):
            is_late = self._effort.is_firm and self.prices and self._elapsed() > self._effort.seconds / 2
            if is_late:
                break
            self._estimate(way)
        leaders = _firsts(self._ranked(), lambda way: way.family)[:_ESTIMATES_SHOWN]
        if not self._compiled and leaders[:1] != self._told[:1]:
            self._told = leaders
            for way in leaders:
                each = self.prices[way]
                size = size_text(each.state_bytes + each.working_bytes)
                self._say(f"Estimating {way}: {each.seconds * 1e3:,.1f} ms a step, {size} a device")

    def _next(self) -> Way | None:
        def is_new(way: Way) -> bool:
            return way not in self.prices and way not in self._errors

        if is_new(first := self._space.first()):
            return first
        ranked = self._ranked()
        fitting = [way for way in ranked if not self._excess(way)]
        best = self.prices[fitting[0]].seconds if fitting else math.inf
        # Saving memory costs time, so only a way that is quicker than the best is worth making smaller.
        for way, each in reversed(self.prices.items()):
            if way not in self._errors and self._excess(way) and each.seconds < best:
                room = (self._room - each.state_bytes) / self._scale
                if (leaner := self._space.leaner(way, each, room)) and is_new(leaner):
                    return leaner
        has_enough = len({way.family for way in fitting}) >= self._effort.compiles
        ways = [*ranked, *self._errors]
        if has_enough:
            ways = [way for way in _firsts(fitting, lambda way: way.kind) if self.prices[way].seconds <= _FAR * best]
        return next((other for way in ways for other in self._space.neighbours(way) if is_new(other)), None)

    def _most_promising(self) -> Way | None:
        """A family that has fitted is tried again only for a quicker member."""
        ranked = self._ranked()
        done: set[object] = set()
        for way in ranked:
            if self._excess(way):
                break
            if way not in self._compiled and way.family not in done:
                return way
            done.add(way.family)
        is_open = ranked and not self._has_fitted and ranked[0] not in self._compiled
        return ranked[0] if is_open else None

    def _estimate(self, way: Way) -> None:
        if way not in self.prices:
            try:
                self.prices[way] = self._problem.price(self._space.strategy(way), self._rates)
            except ValueError as error:
                self._errors[way] = error

    def _compile(self, way: Way) -> None:
        self._say(f"Compiling {way}")
        strategy, each, started = self._space.strategy(way), self.prices[way], time.monotonic()
        try:
            report, program = self._problem.compile(strategy)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if (refusal := read_refusal(str(error))) is None:
                self._errors[way], self._failures = error, self._failures + 1
                self._say(f"Left out {way}: {_cause(error)}")
                return
            peak, usable = refusal
            candidate = candidate_of(strategy, each, peak, max(1, peak - min(self._room, usable)), None)
        else:
            peak, self._notes[way] = report.peak_bytes or 0, report.notes
            device = strategy.mesh.devices.flat[0]
            if device.platform == "gpu" and each.host_bytes and not _uses_host(report):
                peak += 2 * max(x.device_bytes for x in report.leaves if x.on_host) - each.host_bytes
                self._notes[way] = [_HOST_IGNORED, *report.notes]
            if device.platform == "tpu" and report.compiled:
                clock = self._clock or CLOCKS.get(generation_of(device))
                each, self._clock = by_cycles(each, count_cycles(report.compiled.as_text() or ""), clock)
            excess = max(0, peak - self._room) + self._host_excess(way)
            candidate = candidate_of(strategy, each, peak, excess, report.collectives)
            if self._effort.timed and candidate.fits:
                self._say(f"Timing {way}")
                candidate = replace(candidate, measured_step_seconds=time_step(program, self._problem.batch.leaves))
        self._compiled[way] = candidate
        self._scale = max(1, peak - each.state_bytes) / max(1, each.working_bytes)
        self._longest = max(self._longest, time.monotonic() - started)


def by_cycles(each: Price, cycles: int, clock: float | None) -> tuple[Price, float | None]:
    """With a TPU compiler's count in place of the roofline. Where no clock is known, the first candidate sets one."""
    work = each.arithmetic + each.bubble
    if not cycles or work <= each.in_kernels:
        return each, clock
    clock = clock or cycles / (work - each.in_kernels)
    ratio = (cycles / clock + each.in_kernels) / work
    return replace(each, arithmetic=each.arithmetic * ratio, bubble=each.bubble * ratio), clock


def _host_is_full(needed: int, room: float, platform: str) -> str:
    note = f"A device would keep {size_text(needed)} in its host's memory, where it has {size_text(int(room))}."
    remedy = f" The GPUs of a process share {PINNED_VARIABLE}. If the host has more, plan and run with a higher one."
    return note + remedy * (platform == "gpu")


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _uses_host(report: Report) -> bool:
    memory = report.compiled and report.compiled.memory_analysis()
    return bool(memory and memory.host_argument_size_in_bytes)


def _firsts(ways: Iterable[Way], key: Callable[[Way], Hashable]) -> list[Way]:
    """The first with each key, in their order."""
    found: dict[Hashable, Way] = {}
    for way in ways:
        found.setdefault(key(way), way)
    return list(found.values())
