"""Fold the paths of repeated layers into one, such as `layers/0..11/up`."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence

_FEWEST = 2


def fold_paths(paths: Sequence[str], kinds: Sequence[Hashable]) -> list[tuple[str, list[int]]]:
    """Each folded path with the positions that it stands for, in their order. Only those of one kind are folded."""
    # The numbers of a path are its odd pieces.
    rows = [(re.split(r"([0-9]{1,9})", path), [position]) for position, path in enumerate(paths)]
    for at in range(1, max((len(pieces) for pieces, _ in rows), default=0), 2):
        groups: dict[Hashable, list[tuple[list[str], list[int]]]] = defaultdict(list)
        for pieces, members in rows:
            groups[*pieces[:at], None, *pieces[at + 1 :], kinds[members[0]], len(pieces)].append((pieces, members))
        rows = []
        for group in groups.values():
            numbers = sorted(int(pieces[at]) for pieces, _ in group if at < len(pieces))
            if len(numbers) < _FEWEST or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
                rows += group
                continue
            pieces = [*group[0][0][:at], f"{numbers[0]}..{numbers[-1]}", *group[0][0][at + 1 :]]
            rows.append((pieces, sorted(member for _, members in group for member in members)))
    return sorted((("".join(pieces), members) for pieces, members in rows), key=lambda row: row[1][0])
