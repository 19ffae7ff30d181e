"""The loss curve as SVG."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from meshloom._base.page import COLOURS, figure_svg

_INCHES = 7.2, 4
_MOST_POINTS = 600


def can_draw() -> bool:
    """A checkout that was never installed may lack the library, and should still train."""
    return find_spec("matplotlib") is not None


def draw_losses(
    file: Path, steps: Sequence[int], losses: Sequence[float], held_out: Sequence[tuple[int, float]], name: str = "loss"
) -> None:
    """A long run is drawn as the means of equal spans of steps."""
    spans = np.array_split(np.array([steps, losses], float).T, min(len(steps), _MOST_POINTS))
    points = np.array([span.mean(axis=0) for span in spans])

    def draw(figure: Any) -> None:
        axes = figure.add_subplot(xlabel="step", ylabel=name)
        axes.plot(*points.T, color=COLOURS[0], label="training", gid="training")
        axes.plot(*points[-1], "o", color=COLOURS[0], label=f"{losses[-1]:.3f} at the last step")
        if held_out:
            axes.plot(*np.transpose(held_out), "o", color=COLOURS[1], label=f"{held_out[-1][1]:.3f} held out")
        axes.legend()

    file.write_text(figure_svg(draw, _INCHES), encoding="utf-8")
