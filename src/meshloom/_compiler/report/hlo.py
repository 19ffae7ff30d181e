"""Read the collectives and the memory out of a compiled program."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np

from meshloom._base.text import some_text

LABEL = "meshloom_collective_"
"""With a number, the name of a planned collective in the compiled program."""

_KINDS = "all-reduce|all-gather|reduce-scatter|ragged-all-to-all|all-to-all|collective-permute|collective-broadcast"
_COLLECTIVE = re.compile(rf"= (?P<result>.*?) (?P<kind>{_KINDS})(?P<start>-start)?\(")
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_CALLED = re.compile(r"\b(body|calls|to_apply|\w+_computations?)=(\{[^}]*\}|%?[\w.\-]+)")
_TRIPS = re.compile(r'known_trip_count"?:\{"?n"?:"?(\d+)')
_LABEL = re.compile(rf"{LABEL}(\d+)")
_PRODUCT = re.compile(
    r' (dot|convolution)\(|custom_call_target="[^"]*(cublas|cudnn|gemm|triton|mosaic|tpu_custom_call)'
)
_NAME = re.compile(r"\s*(?:ROOT )?%?([\w.\-]+) = ")
_END = re.compile(r"-done\(.*?%?([\w.\-]+)\)")
_CHAIN = re.compile(r'\bchain_id="(\d+)"')


class Instruction(NamedTuple):
    text: str
    computation: str
    runs: int
    loops: tuple[str, ...]
    """The bodies that it is in."""
    is_hidden: bool = False
    """Whether it is, or is inside, an asynchronous operation with a product between its start and its end."""


@dataclass(frozen=True)
class Labelled:
    kind: str
    axes: tuple[str, ...]
    causes: tuple[str, ...]


@dataclass(frozen=True)
class Collective:
    kind: str
    dtype: str
    bytes: int
    """The size on one device of the whole array: a gather's result, or a reduction's operand."""
    devices: int
    """How many devices take part in each group."""
    count: int
    """How often a step runs it. A loop of unknown length counts once."""
    in_loop: bool
    axes: tuple[str, ...] = ()
    """The mesh axes along which the devices of a group lie."""
    cause: str = ""
    """The leaves that it moves or is the gradient of, or the lines of the step that need it."""
    hidden: bool = False
    """Whether the compiled schedule runs a product while it travels. It may still take longer than that does."""

    @property
    def sent_bytes(self) -> int:
        """What one device sends each time. An all-reduce goes round a ring twice."""
        if self.kind in ("collective-permute", "collective-broadcast"):
            return self.bytes
        return (2 if self.kind == "all-reduce" else 1) * self.bytes * (self.devices - 1) // self.devices


def instructions(text: str) -> Iterator[Instruction]:
    """Those of a compiled program, once for each place that calls them."""
    computations: dict[str, list[str]] = {}
    entry, lines = "", []  # type: str, list[str]
    for line in text.splitlines():
        if header := _HEADER.match(line):
            lines = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif line.startswith(" ") or not lines:
            lines.append(line)
        else:
            # The attributes of a Pallas kernel have line ends in them.
            lines[-1] += line

    @cache
    def multiplies(line: str) -> bool:
        called = (name for _, names in _CALLED.findall(line) for name in re.findall(r"[\w.\-]+", names))
        return bool(_PRODUCT.search(line)) or any(multiplies(x) for name in called for x in computations.get(name, ()))

    @cache
    def hidden_in(name: str) -> set[str]:
        """A compiled program is in the order of its schedule."""
        under_way: dict[str, str] = {}
        hidden: set[str] = set()
        for line in computations.get(name, ()):
            if "-start(" in line and (start := _NAME.match(line)):
                under_way[start[1]] = line
            elif end := _END.search(line):
                under_way.pop(end[1], None)
            elif under_way and multiplies(line):
                hidden.update(under_way.values())
        return {line for line in hidden if '"is_sync":true' not in line}

    def visit(name: str, runs: int, loops: tuple[str, ...], is_inside: bool = False) -> Iterator[Instruction]:
        for line in computations.get(name, ()):
            yield Instruction(line, name, runs, loops, is_hidden := is_inside or line in hidden_in(name))
            for role, names in _CALLED.findall(line):
                for called in re.findall(r"[\w.\-]+", names):
                    if role == "body":
                        yield from visit(called, runs * _trips(line, computations), (*loops, called))
                    else:
                        yield from visit(called, runs, loops, is_hidden)

    return visit(entry, 1, ())


def find_collectives(
    text: str, mesh: Mapping[str, int], plan: Sequence[Labelled] = (), *, outer_loops: int = 0
) -> list[Collective]:
    """`plan` has those that the compiler wrote. `outer_loops` is how many loops stand for the steps themselves."""
    found: Counter[Collective] = Counter()
    causes: dict[Collective, dict[str, None]] = {}
    seen: set[tuple[tuple[str, ...], str, str]] = set()
    for line, computation, runs, loops, is_hidden in instructions(text):
        if (match := _COLLECTIVE.search(line)) is None:
            continue
        # The TPU compiler repeats a collective in every fusion that it overlaps.
        if chain := _CHAIN.search(line):
            if (loops, match["kind"], chain[1]) in seen:
                continue
            seen.add((loops, match["kind"], chain[1]))
        group = _group_size(line, math.prod(mesh.values()))
        kind, dtype, size = _payload(match, group)
        # It also writes some reduce-scatters as a fusion of an all-reduce and a slice.
        kind = "reduce-scatter" if computation.startswith("all-reduce-scatter") else kind
        planned = plan[int(label[1])] if plan and (label := _LABEL.search(line)) else None
        if planned is None and kind == "ragged-all-to-all":  # XLA rewrites it, and drops its name.
            planned = next((each for each in plan if each.kind == kind), None)
        axes = _group_axes(line, mesh) or (planned.axes if planned else ())
        collective = Collective(
            kind, dtype, size, group, 1, len(loops) > outer_loops, axes, hidden=is_hidden or bool(chain)
        )
        found[collective] += runs
        causes.setdefault(collective, {}).update(dict.fromkeys(planned.causes if planned else ["XLA"]))
    listed = [replace(each, count=count, cause=some_text(list(causes[each]), 3)) for each, count in found.items()]
    return sorted(listed, key=lambda collective: (collective.kind, -collective.bytes))


def _trips(loop: str, computations: dict[str, list[str]]) -> int:
    if known := _TRIPS.search(loop):
        return int(known[1])
    # A TPU program does not say, but a scan counts from zero while its counter is below a constant.
    condition = re.search(r"condition=%?([\w.\-]+)", loop)
    test = "\n".join(computations.get(condition[1], ())) if condition else ""
    below = re.search(r"ROOT .* compare\([^,]*, (%?[\w.\-]+)\), direction=LT", test)
    limit = below and re.search(rf"{re.escape(below[1])} = s\d+\[\]\S* constant\((\d+)\)", test)
    return int(limit[1]) if limit else 1


def _payload(match: re.Match[str], group: int) -> tuple[str, str, int]:
    kind, result = match["kind"], match["result"]
    if match["start"] and kind != "all-reduce":
        # An asynchronous start gives its operands, its results and some state of its own. Each may be a tuple.
        result = _elements(result)[1]
    arrays = [
        (math.prod(int(size) for size in shape.split(",") if size) * int(bits or 8) // 8, dtype)
        for dtype, bits, shape in _ARRAY.findall(result)
    ]
    return kind, max(arrays)[1], sum(size for size, _ in arrays) * (group if kind == "reduce-scatter" else 1)


def _elements(shape: str) -> list[str]:
    elements, depth = [""], 0
    for character in shape[1:-1]:
        depth += (character in "([{") - (character in ")]}")
        if character == "," and not depth:
            elements.append("")
        else:
            elements[-1] += character
    return elements


def _group_axes(line: str, mesh: Mapping[str, int]) -> tuple[str, ...]:
    """Where the program lists the devices of its groups, the axes along which those differ."""
    listed = re.search(r"(?:replica_groups|source_target_pairs)=\{(\{[\d,{}]+\})\}", line)
    differ = np.zeros(len(mesh), bool)
    for group in re.findall(r"[\d,]*\d", listed[1] if listed else ""):
        places = np.array(np.unravel_index(list(map(int, group.split(","))), tuple(mesh.values())))
        differ |= (places != places[:, :1]).any(axis=1)
    return tuple(axis for axis, flag in zip(mesh, differ, strict=True) if flag)


def _group_size(line: str, devices: int) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", line):
        return listed[1].count(",") + 1
    if iota := re.search(r"replica_groups=\[\d+,(\d+)\]", line):
        return int(iota[1])
    if named := re.search(r"replica_groups=mesh\[([^\]]*)\][^{]*\{([^}]*)\}", line):
        sizes = dict(re.findall(r"'([^']+)'=(\d+)", named[1]))
        axes = re.findall(r"'([^']+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return 2 if "source_target_pairs" in line else devices
