"""Read the shapes of an SVG picture."""

import re

import numpy as np


def points_of(group):
    return np.array(re.findall(r"-?[\d.]+", group.find("{*}path").get("d")), float).reshape(-1, 2)


def bar_widths(picture, part):
    bars = (group for group in picture.findall(".//{*}g") if re.fullmatch(rf"{part}-\d+", group.get("id", "")))
    return [np.ptp(points_of(bar)[:, 0]) for bar in bars]
