"""Paragraphs, tables and bar charts, for a terminal or a notebook. Every string that is given stays text."""

import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from meshloom._base.text import printable, table_text

Table = list[tuple[str, ...]]
"""The first row is the header."""

# Told apart with any kind of colour vision, and on a dark page too.
COLOURS = ("#0072b2", "#e69f00", "#999999", "#009e73", "#cc79a7", "#56b4e9")
SVG = "http://www.w3.org/2000/svg"
_WIDTH_INCHES, _ROW_INCHES = 9, 0.24
_LONGEST_LABEL = 64


@dataclass(frozen=True)
class Chart:
    """Bars that lie flat, each of several parts."""

    title: str
    parts: Sequence[str]
    rows: Sequence[tuple[str, Sequence[float]]]
    amount: Callable[[float], str]
    limit: float | None = None
    """Marked with a line, if a bar comes near it."""


def page_text(parts: Sequence[str | Table]) -> str:
    return "\n\n".join(printable(part, keep="\n") if isinstance(part, str) else table_text(*part) for part in parts)


def page_html(parts: Sequence[str | Table], picture: str) -> str:
    """The picture comes after the first part."""
    page = Element("div")
    for part in parts:
        if isinstance(part, str):
            # Text of several lines keeps its spacing.
            SubElement(page, "pre" if "\n" in part else "p").text = printable(part, keep="\n")
            continue
        table = SubElement(page, "table")
        for number, row in enumerate(part):
            line = SubElement(table, "tr")
            for cell in row:
                SubElement(line, "td" if number else "th", style="text-align:left").text = printable(cell)
    drawing = fromstring(picture)
    for element in drawing.iter():
        element.tag = element.tag.rpartition("}")[2]  # HTML takes no prefix of a namespace.
    drawing.set("xmlns", SVG)
    page.insert(1, drawing)
    # A notebook would take what is between two dollar signs for a formula.
    return tostring(page, "unicode", short_empty_elements=False).replace("$", "&#36;")


def charts_svg(*charts: Chart) -> str:
    """One under another, leaving out those with no rows."""
    charts = tuple(chart for chart in charts if chart.rows) or charts[:1]
    heights = [_ROW_INCHES * (len(chart.rows) + 3) for chart in charts]

    def draw(figure: Any) -> None:
        for chart, (axes,) in zip(
            charts, figure.subplots(len(charts), squeeze=False, height_ratios=heights), strict=True
        ):
            _draw_bars(chart, axes)

    return figure_svg(draw, (_WIDTH_INCHES, sum(heights)))


def figure_svg(draw: Callable[[Any], None], inches: tuple[float, float]) -> str:
    """What `draw` puts on a Matplotlib figure, whatever the user's own settings are. Its text stays text."""
    from matplotlib import style
    from matplotlib.figure import Figure

    settings = {"svg.fonttype": "none", "svg.hashsalt": "meshloom", "text.parse_math": False, "font.size": 9}
    with style.context(["default", settings]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The viewer's fonts draw it.
        draw(figure := Figure(inches, layout="constrained"))
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"])
        )
    return text.getvalue()


def _draw_bars(chart: Chart, axes: Any) -> None:
    places, ends = range(len(chart.rows)), [0.0] * len(chart.rows)
    for number, (part, colour) in enumerate(zip(chart.parts, COLOURS, strict=False)):
        amounts = [row[number] for _, row in chart.rows]
        bars = axes.barh(places, amounts, left=ends, color=colour, label=part)
        ends = [end + amount for end, amount in zip(ends, amounts, strict=True)]
        for place, bar in enumerate(bars):
            bar.set_gid(f"{part}-{place}".replace(" ", "-"))
    axes.bar_label(bars, list(map(chart.amount, ends)), padding=4)
    limit = chart.limit if chart.limit and chart.limit < 2 * max(ends, default=0) else 0
    if limit:
        axes.axvline(limit, color="black", linestyle="--", linewidth=1)
    axes.set(xlim=(0, 1.2 * max([*ends, limit]) or 1), xticks=[], frame_on=False)
    axes.set_yticks(places, [_label(name) for name, _ in chart.rows])
    axes.invert_yaxis()
    axes.set_title(chart.title, loc="left", fontweight="bold", pad=20)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(chart.parts), frameon=False, borderaxespad=0)


def _label(name: str) -> str:
    name = printable(name)
    half = _LONGEST_LABEL // 2
    return name if len(name) <= _LONGEST_LABEL else f"{name[: half - 3]}...{name[-half:]}"
