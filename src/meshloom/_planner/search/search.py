"""Go from strategy to neighbouring strategy by their costs, and compile the best few."""

import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace

import jax

from meshloom._base.axes import axes_text
from meshloom._base.paths import WHOLE_STATE
from meshloom._base.text import size_text
from meshloom._compiler.backends import Backend
from meshloom._compiler.strategy import Strategy
from meshloom._loop.explain import Report
from meshloom._planner.cost.estimate import Cost
from meshloom._planner.result.candidate import Candidate, LargeArray, candidate_of
from meshloom._planner.search.problem import Problem
from meshloom._planner.search.space import Space
from meshloom._planner.targets.chips import Rates
from meshloom._planner.targets.measure import slowest, time_step
from meshloom._planner.targets.tpus import CLOCKS, count_cycles, generation_of, read_refusal

# The effort is counted in operations lowered, and not in seconds, so that a plan does not depend on the machine's load.
_OPERATIONS, _FEWEST, _MOST = 60_000, 12, 90
_FIRST_PART = 1 / 5
"""Of that effort, after which the first estimates are told."""
_FAR = 1.5
"""The best of each kind has its neighbours tried, unless it takes this many times as long as the best of all."""
# How many more candidates than were asked for to compile while none has fitted.
_RETRIES = 3
# What XLA fails on this often lies in the step, and not in a strategy.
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
    is_strict: bool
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
        self._most = min(max(_OPERATIONS // (problem.operations or 1), _FEWEST), _MOST)
        self.prices: dict[Strategy, Cost] = {}
        self._compiled: dict[Strategy, Candidate] = {}
        self._errors: dict[Strategy, Exception] = {}
        self._notes: dict[Strategy, list[str]] = {}
        self._scale = 1.0
        """The compiler's working memory over the estimated, when last seen."""
        self._clock: float | None = None
        self._told: list[Strategy] = []
        self._longest, self._is_cut_short, self._failures = 0.0, False, 0

    def run(self) -> list[tuple[Strategy, Candidate]]:
        """Those that fit by time, then the others by how far they are from it."""
        wanted = self._effort.compiles
        self._explore(math.ceil(self._most * _FIRST_PART))
        while len(self._compiled) < wanted + _RETRIES and not (self._has_fitted and len(self._compiled) >= wanted):
            self._explore(max(self._most + _RETRIES * len(self._compiled), 4 * wanted))
            if self._failures >= _MOST_FAILURES or (strategy := self._most_promising()) is None or not self._has_time():
                break
            self._compile(strategy)
        plain = self._space.data_parallel()
        if plain and plain not in self._compiled and plain not in self._errors and self._has_time():
            self._estimate(plain)
            # A compiler that does not refuse such a program spends its time complaining.
            backend = self._space.backend
            is_hopeless = not (backend.is_host or backend.refuses_too_large) and self._compiled and plain in self.prices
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

    def notes(self, best: Strategy) -> list[str]:
        more = f"Compiling is slow, so the search stopped after {self._effort.seconds:g} s. For more, raise time_limit."
        notes = [*self._notes.get(best, ()), *self._left_out(), *[more] * self._is_cut_short]
        if self._host_excess(best):
            notes.insert(0, _host_is_full(self.prices[best].host_bytes, self._host_room, self._space.backend))
        return notes

    def largest_arrays(self, strategy: Strategy) -> list[LargeArray]:
        leaves = self._problem.leaves_under(self._space.completed(strategy))
        arrays = [LargeArray(x.path or WHOLE_STATE, x.shape, x.dtype, x.device_bytes) for x in leaves if not x.on_host]
        arrays += [
            LargeArray(f"(a tile from {op})", v.shape, str(v.dtype), v.nbytes)
            for op, v in self.prices[strategy].largest
        ]
        return sorted(arrays, key=lambda array: -array.device_bytes)[:_LARGEST_SHOWN]

    @property
    def _has_fitted(self) -> bool:
        return any(candidate.fits for candidate in self._compiled.values())

    def _left_out(self) -> list[str]:
        """One line for each cause."""
        causes = {_cause(error): strategy for strategy, error in reversed(self._errors.items())}
        return [f"Left out {_text(strategy)}: {cause}" for cause, strategy in reversed(causes.items())][:_LARGEST_SHOWN]

    def _elapsed(self, more: float = 0) -> float:
        seconds = time.monotonic() - self._started + more
        return slowest(seconds) if self._effort.is_shared else seconds

    def _has_time(self) -> bool:
        """For one more compilation as long as the longest so far."""
        may_stop = self._has_fitted or (self._effort.is_strict and self._compiled)
        self._is_cut_short |= bool(may_stop) and self._elapsed(self._longest) > self._effort.seconds
        return not self._is_cut_short

    def _excess(self, strategy: Strategy) -> float:
        if strategy in self._compiled:
            return self._compiled[strategy].excess_bytes
        each = self.prices[strategy]
        return max(0, each.state_bytes + each.working_bytes * self._scale - self._room) + self._host_excess(strategy)

    def _host_excess(self, strategy: Strategy) -> int:
        return math.ceil(max(0, self.prices[strategy].host_bytes - self._host_room))

    def _ranked(self) -> list[Strategy]:
        strategies = (strategy for strategy in self.prices if strategy not in self._errors)
        return sorted(strategies, key=lambda strategy: (self._excess(strategy), self.prices[strategy].seconds))

    def _explore(self, most: int) -> None:
        while len(self.prices.keys() | self._errors.keys()) < most and (strategy := self._next()):
            is_late = self._effort.is_strict and self.prices and self._elapsed() > self._effort.seconds / 2
            if is_late:
                break
            self._estimate(strategy)
        leaders = _firsts(self._ranked(), _family)[:_ESTIMATES_SHOWN]
        if not self._compiled and leaders[:1] != self._told[:1]:
            self._told = leaders
            for strategy in leaders:
                each = self.prices[strategy]
                size = size_text(each.state_bytes + each.working_bytes)
                self._say(f"Estimating {_text(strategy)}: {each.seconds * 1e3:,.1f} ms a step, {size} a device")

    def _next(self) -> Strategy | None:
        def is_new(strategy: Strategy) -> bool:
            return strategy not in self.prices and strategy not in self._errors

        if is_new(first := self._space.first()):
            return first
        ranked = self._ranked()
        fitting = [strategy for strategy in ranked if not self._excess(strategy)]
        best = self.prices[fitting[0]].seconds if fitting else math.inf
        # Saving memory costs time, so only a strategy that is quicker than the best is worth making smaller.
        for strategy, each in reversed(self.prices.items()):
            if strategy not in self._errors and self._excess(strategy) and each.seconds < best:
                room = (self._room - each.state_bytes) / self._scale
                if (leaner := self._space.leaner(strategy, each, room)) and is_new(leaner):
                    return leaner
        has_enough = len({_family(strategy) for strategy in fitting}) >= self._effort.compiles
        strategies = [*ranked, *self._errors]
        if has_enough:
            strategies = [
                strategy for strategy in _firsts(fitting, _kind) if self.prices[strategy].seconds <= _FAR * best
            ]
        return next(
            (other for strategy in strategies for other in self._space.neighbours(strategy) if is_new(other)), None
        )

    def _most_promising(self) -> Strategy | None:
        """A family that has fitted is tried again only for a quicker member."""
        ranked = self._ranked()
        done: set[object] = set()
        for strategy in ranked:
            if self._excess(strategy):
                break
            if strategy not in self._compiled and _family(strategy) not in done:
                return strategy
            done.add(_family(strategy))
        is_open = ranked and not self._has_fitted and ranked[0] not in self._compiled
        return ranked[0] if is_open else None

    def _estimate(self, strategy: Strategy) -> None:
        if strategy not in self.prices:
            try:
                self.prices[strategy] = self._problem.price(self._space.completed(strategy), self._rates)
            except ValueError as error:
                self._errors[strategy] = error

    def _compile(self, strategy: Strategy) -> None:
        self._say(f"Compiling {_text(strategy)}")
        completed, each, started = self._space.completed(strategy), self.prices[strategy], time.monotonic()
        try:
            report, program = self._problem.compile(completed)
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            if (refusal := read_refusal(str(error))) is None:
                self._errors[strategy], self._failures = error, self._failures + 1
                self._say(f"Left out {_text(strategy)}: {_cause(error)}")
                return
            peak, usable = refusal
            candidate = candidate_of(completed, each, peak, max(1, peak - min(self._room, usable)), None)
        else:
            peak, self._notes[strategy] = report.peak_bytes or 0, report.notes
            if self._space.backend.pinned and each.host_bytes and not _uses_host(report):
                peak += 2 * max(x.device_bytes for x in report.leaves if x.on_host) - each.host_bytes
                self._notes[strategy] = [_HOST_IGNORED, *report.notes]
            if report.compiled and (cycles := count_cycles(report.compiled.as_text() or "")):
                clock = self._clock or CLOCKS.get(generation_of(strategy.mesh.devices.flat[0]))
                each, self._clock = by_cycles(each, cycles, clock)
            excess = max(0, peak - self._room) + self._host_excess(strategy)
            candidate = candidate_of(completed, each, peak, excess, report.collectives)
            if self._effort.timed and candidate.fits:
                self._say(f"Timing {_text(strategy)}")
                candidate = replace(candidate, measured_step_seconds=time_step(program, self._problem.batch.leaves))
        self._compiled[strategy] = candidate
        self._scale = max(1, peak - each.state_bytes) / max(1, each.working_bytes)
        self._longest = max(self._longest, time.monotonic() - started)


def by_cycles(each: Cost, cycles: int, clock: float | None) -> tuple[Cost, float | None]:
    """With a TPU compiler's count in place of the roofline. Where no clock is known, the first candidate sets one."""
    work = each.arithmetic + each.bubble
    if not cycles or work <= each.in_kernels:
        return each, clock
    clock = clock or cycles / (work - each.in_kernels)
    ratio = (cycles / clock + each.in_kernels) / work
    return replace(each, arithmetic=each.arithmetic * ratio, bubble=each.bubble * ratio), clock


def _host_is_full(needed: int, room: float, backend: Backend) -> str:
    note = f"A device would keep {size_text(needed)} in its host's memory, where it has {size_text(int(room))}."
    if backend.pinned:
        note += (
            f" The GPUs of a process share {backend.pinned[0]}. If the host has more, plan and run with a higher one."
        )
    return note


def _family(x: Strategy) -> Hashable:
    return x.mesh, x.update, x.frozen


def _kind(x: Strategy) -> Hashable:
    """The axes that split the model."""
    return frozenset(axis for axis, size in x.mesh.shape.items() if size > 1) - {"replica", "data", "seq"}


def _text(x: Strategy) -> str:
    parts = [axes_text(x.mesh.shape), x.update, *["frozen leaves gathered"] * (x.frozen == "gathered")]
    parts += [f"{x.microbatches} microbatches"] * ((x.microbatches or 1) > 1)
    parts += [f"interleave {x.interleave}"] * bool(x.interleave)
    return ", ".join(
        parts + [f"recompute {x.recompute}"] * bool(x.recompute) + ["optimizer on the host"] * x.slots_on_host
    )


def _cause(error: Exception) -> str:
    return str(error).partition("\n")[0]


def _uses_host(report: Report) -> bool:
    memory = report.compiled and report.compiled.memory_analysis()
    return bool(memory and memory.host_argument_size_in_bytes)


def _firsts(strategies: Iterable[Strategy], key: Callable[[Strategy], Hashable]) -> list[Strategy]:
    """The first with each key, in their order."""
    found: dict[Hashable, Strategy] = {}
    for strategy in strategies:
        found.setdefault(key(strategy), strategy)
    return list(found.values())
