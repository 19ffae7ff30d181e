"""Draw tiles as text."""

from collections.abc import Sequence

import numpy as np

_MOST_CELLS = 16  # Along one dimension, and in one cell.


def draw_tiles(holders: np.ndarray) -> str:
    """Boxes of devices from `[*tile counts, copies]`: one grid, or several above two dimensions."""
    if holders.ndim <= 3:
        rows = holders.reshape(*holders.shape[:-1], *(1,) * (3 - holders.ndim), -1)
        shown = rows[:_MOST_CELLS, :_MOST_CELLS]
        cells = [[_listed(cell) for cell in row] for row in shown]
        rest = f"\n... {rows.shape[0]} x {rows.shape[1]} tiles in all" if shown.shape != rows.shape else ""
        return draw_grid(cells) + rest
    split = [dim for dim, count in enumerate(holders.shape[:-1]) if count > 1]
    whole = [dim for dim in range(holders.ndim - 1) if dim not in split]
    down, across = sorted((split[::-1] + whole)[:2])
    pages = np.moveaxis(holders, (down, across), (-3, -2))
    lines = [f"dimension {down} down, dimension {across} across"]
    for number, page in enumerate(np.ndindex(pages.shape[:-3])):
        if number == _MOST_CELLS:
            return "\n".join([*lines, "..."])
        index = [str(position) for position in page]
        index.insert(down, ":")
        index.insert(across, ":")
        lines += [f"tiles [{', '.join(index)}]", draw_tiles(pages[page])]
    return "\n".join(lines)


def draw_grid(cells: Sequence[Sequence[str]]) -> str:
    width = max(len(cell) for row in cells for cell in row)
    rule = "+" + ("-" * (width + 2) + "+") * len(cells[0])
    rows = ("| " + " | ".join(cell.center(width) for cell in row) + " |" for row in cells)
    return "\n".join([rule, *(f"{row}\n{rule}" for row in rows)])


def _listed(devices: np.ndarray) -> str:
    return ",".join(map(str, devices[:_MOST_CELLS])) + ",..." * (len(devices) > _MOST_CELLS)
