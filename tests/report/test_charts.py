"""The geometry and the text of charts."""

import re
from xml.etree import ElementTree

import polars as pl
import pytest
from matplotlib.textpath import TextPath

from chartcast.report.charts import AxisSpec, draw_line_chart, draw_ranking_chart


def draw_ranking(points, axis):
    return ElementTree.fromstring(draw_ranking_chart("name", "", pl.DataFrame(points), axis).svg)


def get_text_positions(svg):
    """Return the x and y of each line of text. Matplotlib positions the lines of a wrapped label by a transform."""
    positions = {}
    for text in svg.iterfind(".//{*}text"):
        coordinates = (
            (text.get("x"), text.get("y")) if text.get("x") else re.findall(r"-?[\d.]+", text.get("transform"))
        )
        positions[text.text] = tuple(map(float, coordinates[:2]))
    return positions


def get_path_xs(svg, group_id):
    path = svg.find(f".//{{*}}g[@id='{group_id}']/{{*}}path")
    return [float(number) for number in re.findall(r"-?[\d.]+", path.get("d"))[::2]]


def test_ranking_chart_draws_intervals_at_their_axis_values():
    points = {"name": ["a", "b"], "x": [0.7, 0.8], "low": [0.65, 0.75], "high": [0.75, 0.88]}
    svg = draw_ranking(points, AxisSpec("AUROC"))
    positions = get_text_positions(svg)
    first, second = svg.findall(".//{*}g[@id='estimates']//{*}use")
    assert [float(first.get("x")), float(second.get("x"))] == pytest.approx(
        [positions["0.70"][0], positions["0.80"][0]]
    )
    assert float(first.get("y")) < float(second.get("y")) == pytest.approx(positions["b"][1], abs=5)
    assert get_path_xs(svg, "intervals") == pytest.approx([positions["0.65"][0], positions["0.75"][0]])


def test_ranking_chart_draws_bars_from_zero_to_their_axis_values():
    svg = draw_ranking({"name": ["a", "b"], "x": [0.7, 0.8]}, AxisSpec("", is_percent=True))
    positions, bar_xs = get_text_positions(svg), get_path_xs(svg, "bar-1")
    assert [min(bar_xs), max(bar_xs)] == pytest.approx([positions["0%"][0], positions["80%"][0]])


@pytest.mark.parametrize("label", ["".join(f"W{index}" for index in range(60)), " ".join(map(str, range(1000, 1060)))])
def test_ranking_chart_shows_long_label_in_full(label):
    svg = draw_ranking({"name": [label, "short"], "x": [0.7, 0.8]}, AxisSpec("", is_percent=True))
    positions = get_text_positions(svg)
    lines = [line for line in positions if line in label]
    assert "".join(lines).replace(" ", "") == label.replace(" ", "")
    for line in lines:
        x, y = positions[line]
        assert 0 <= x < x + TextPath((0, 0), line, size=9).get_extents().width < positions["0%"][0]
        assert 9 <= y <= positions["short"][1] - 9


def test_line_chart_shows_long_series_name_in_full():
    name = "one series name that is much longer than the legend is wide"
    points = pl.DataFrame({"series": name, "x": [0, 1], "y": [0, 1]})
    svg = ElementTree.fromstring(draw_line_chart("name", "", points, AxisSpec("X"), AxisSpec("Y")).svg)
    assert name in " ".join(get_text_positions(svg))
