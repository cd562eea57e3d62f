"""Matplotlib charts. Each is drawn from one table of points, so the saved CSV holds exactly what was drawn."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

import polars as pl

from chartcast.report.blocks import ReportFigure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

UNIT_LIMITS = (0, 1.01)

# The Okabe-Ito palette, with line styles that also distinguish series in grayscale.
_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#888888"]
_LINE_STYLES = ["-", "--", "-.", ":"] * 2
MAX_SERIES = len(_COLORS)
_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "chartcast",
    "text.parse_math": False,  # a variable's name may contain dollar signs
}
_HALF_WIDTH_INCHES = (3.7, 3.3)
_FULL_WIDTH_INCHES = 7.2
_TEXT_LINE_INCHES = 0.155
_X_AXIS_INCHES = 0.65
_MAX_MARKED_POINTS = 7
_MAX_LEGEND_COLUMNS = 40
_MAX_LABEL_COLUMNS = 48
_MAX_UNROTATED_CHARACTERS = 24


@dataclass(frozen=True)
class AxisSpec:
    """How an axis is drawn.

    Attributes:
        label: The axis label, and the name of the column in the saved CSV.
        limits: The range, or None to fit the data.
        is_percent: Whether fractions are labeled as percentages.
        is_integer: Whether ticks are restricted to integers.
    """

    label: str
    limits: tuple[float, float] | None = None
    is_percent: bool = False
    is_integer: bool = False


def stack_series(tables: Mapping[str, pl.DataFrame], /, **columns: str | pl.Expr) -> pl.DataFrame:
    """Select `columns` from each of `tables` and concatenate them, with each table's key in the column `series`."""
    return pl.concat(table.select(series=pl.lit(name), **columns) for name, table in tables.items())


def draw_line_chart(
    name: str, caption: str, points: pl.DataFrame, x: AxisSpec, y: AxisSpec, *, has_diagonal: bool = False
) -> ReportFigure:
    """Draw one line for each series.

    Args:
        name: The stem of the figure's files.
        caption: The caption.
        points: Columns `series`, `x` and `y`, and optionally a band from `low` to `high`.
        x: The horizontal axis.
        y: The vertical axis.
        has_diagonal: Whether to draw the identity line.

    Returns:
        A half-width figure.
    """
    with _create_axes(*_HALF_WIDTH_INCHES) as (axes, svg):
        if has_diagonal:
            axes.axline((0, 0), slope=1, color="#aaaaaa", linewidth=0.8, linestyle="-")
        lines, labels = [], []
        for (series,), rows in points.group_by("series", maintain_order=True):
            marker = "o" if rows.height <= _MAX_MARKED_POINTS else None
            (line,) = axes.plot(rows["x"], rows["y"], linewidth=1.5, marker=marker, markersize=3)
            if "low" in rows.columns:
                axes.fill_between(rows["x"], rows["low"], rows["high"], color=line.get_color(), alpha=0.15, linewidth=0)
            lines.append(line)
            labels.append(_wrap_label(str(series), _MAX_LEGEND_COLUMNS))
        axes.legend(lines, labels, loc="lower right" if has_diagonal else "best")
        _configure_axes(axes, x, y)
    return ReportFigure(name, caption, svg.getvalue(), points.rename({"x": x.label, "y": y.label}))


def draw_bar_chart(name: str, caption: str, points: pl.DataFrame, x: AxisSpec, y: AxisSpec) -> ReportFigure:
    """Draw vertical bars, grouped by category.

    Args:
        name: The stem of the figure's files.
        caption: The caption.
        points: Columns `series`, `x` (the category, as text) and `y`.
        x: The horizontal axis.
        y: The vertical axis.

    Returns:
        A half-width figure.
    """
    categories, series_tables = points["x"].unique(maintain_order=True).to_list(), points.partition_by("series")
    bar_width = 0.8 / len(series_tables)
    with _create_axes(*_HALF_WIDTH_INCHES) as (axes, svg):
        for index, rows in enumerate(series_tables):
            offset = (index + 0.5) * bar_width - 0.4
            positions = [categories.index(category) + offset for category in rows["x"]]
            axes.bar(positions, rows["y"], bar_width, label=rows["series"][0])
        rotation, alignment = (40, "right") if sum(map(len, categories)) > _MAX_UNROTATED_CHARACTERS else (0, "center")
        axes.set_xticks(range(len(categories)), categories, rotation=rotation, ha=alignment)
        if len(series_tables) > 1:
            axes.legend()
        _configure_axes(axes, x, y)
    return ReportFigure(name, caption, svg.getvalue(), points.rename({"x": x.label, "y": y.label}))


def draw_ranking_chart(name: str, caption: str, points: pl.DataFrame, x: AxisSpec) -> ReportFigure:
    """Draw one labeled row for each point, from the top down. Long labels are wrapped, never truncated.

    Args:
        name: The stem of the figure's files.
        caption: The caption.
        points: Columns `name` and `x`, drawn as horizontal bars. With `low` and `high`, as a forest plot.
        x: The horizontal axis.

    Returns:
        A full-width figure.
    """
    labels = [_wrap_label(label, _MAX_LABEL_COLUMNS) for label in points["name"]]
    row_heights = [label.count("\n") + 1.45 for label in labels]  # in lines of text, with spacing
    centers = [bottom - height / 2 for bottom, height in zip(accumulate(row_heights), row_heights, strict=True)]
    with _create_axes(_FULL_WIDTH_INCHES, sum(row_heights) * _TEXT_LINE_INCHES + _X_AXIS_INCHES) as (axes, svg):
        if "low" in points.columns:
            axes.hlines(centers, points["low"], points["high"], color=_COLORS[0], linewidth=1.5, gid="intervals")
            axes.plot(points["x"], centers, marker="o", markersize=5, linestyle="none", gid="estimates")
        else:
            for index, bar in enumerate(axes.barh(centers, points["x"], height=1)):
                bar.set_gid(f"bar-{index}")
        axes.set_yticks(centers, labels, verticalalignment="center")
        axes.tick_params(axis="y", length=0)
        _configure_axes(axes, x, AxisSpec("", (sum(row_heights), 0)))
    return ReportFigure(name, caption, svg.getvalue(), points.rename({"x": x.label}), is_wide=True)


@contextmanager
def _create_axes(width_inches: float, height_inches: float) -> Iterator[tuple[Axes, io.StringIO]]:
    """Yield empty axes, and a buffer that holds their SVG once the block has ended."""
    from matplotlib import rc_context, rcsetup
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    style: Any = _STYLE | {"axes.prop_cycle": rcsetup.cycler(color=_COLORS, linestyle=_LINE_STYLES)}
    with rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # text is saved as text, and the browser has its own fonts
        figure, svg = Figure(figsize=(width_inches, height_inches), layout="tight"), io.StringIO()
        yield figure.add_subplot(), svg
        FigureCanvasSVG(figure).print_figure(svg, format="svg", metadata={"Date": None, "Creator": None})


def _configure_axes(axes: Axes, x: AxisSpec, y: AxisSpec) -> None:
    for axis, spec, set_limits in ((axes.xaxis, x, axes.set_xlim), (axes.yaxis, y, axes.set_ylim)):
        axis.set_label_text(_wrap_label(spec.label, _MAX_LABEL_COLUMNS))
        if spec.limits and spec.limits[0] != spec.limits[1]:
            set_limits(*spec.limits)
        _configure_ticks(axis, spec)


def _configure_ticks(axis: Axis, spec: AxisSpec) -> None:
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    if spec.is_percent:
        axis.set_major_formatter(PercentFormatter(1))
    if spec.is_percent or spec.is_integer:
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=spec.is_integer))


def _wrap_label(text: str, max_columns: int) -> str:
    has_wide_characters = any(east_asian_width(character) in ("W", "F") for character in text)
    return textwrap.fill(text, max_columns // 2 if has_wide_characters else max_columns)
