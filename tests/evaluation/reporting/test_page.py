import math
import re

import matplotlib
import pytest

from fvedge.evaluation.reporting import Axis, Page, Series
from fvedge.evaluation.reporting.charts import render_chart

MARKUP = '"><script>alert(1)</script>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def markup_page():
    """The HTML of a page with `MARKUP` in every text field."""
    page = Page(MARKUP)
    page.add_paragraph(MARKUP)
    page.add_table([MARKUP], [[MARKUP]])
    page.add_chart(MARKUP, [Series(MARKUP, [1, 2], [3, 4])], Axis(MARKUP), Axis(MARKUP))
    return page.render_html()


def extract_labels(svg):
    return re.findall(r"<text[^>]*>([^<]*)</text>", svg)


def test_page_escapes_text(markup_page):
    assert "<script" not in markup_page
    assert "{{ 7 * 7 }}" in markup_page


def test_page_references_no_external_resources(markup_page):
    assert not re.search("https?:", markup_page)


@pytest.mark.parametrize("label", ["$x^2$", r"$\invalid{$"])
def test_chart_labels_are_not_parsed_as_math(label):
    with matplotlib.rc_context({"text.usetex": True}):  # as a user's matplotlibrc may set
        assert label in extract_labels(render_chart([], Axis(label), Axis("")))


def test_log_axis_has_one_tick_per_decade():
    svg = render_chart([Series("", [1e-4, 1e-2, 1], [0, 5, 10])], Axis("", log=True, percent=True), Axis(""))
    assert [label for label in extract_labels(svg) if "%" in label] == ["0.01%", "0.1%", "1%", "10%", "100%"]


def test_chart_omits_invalid_points():
    axes = Axis("", log=True), Axis("")
    expected_svg = render_chart([Series("", [0.01, 1], [0, 10])], *axes)
    assert render_chart([Series("", [0.01, 0, 0.1, 1], [0, 5, math.nan, 10])], *axes) == expected_svg


def test_single_point_is_rendered_as_marker():
    assert render_chart([Series("", [0], [0])], Axis(""), Axis("")).count("<use") == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("series_list", [[], [Series("", [1], [0])]], ids=["no_series", "no_valid_points"])
def test_empty_chart_has_ticks(series_list):
    assert extract_labels(render_chart(series_list, Axis(""), Axis("", log=True)))
