from xml.etree import ElementTree

import pytest

from pipeactor.observe.timeline import COLOURS, Arrow, Bar, Panel, Row, draw


def render(*panels, **options):
    return ElementTree.fromstring(draw(panels, **options))


def boxes(svg):
    """The rectangles of the spans, by their tooltip's first part."""
    rectangles = svg.findall("{*}rect[{*}title]")
    return {box.findtext("{*}title").partition(":")[0]: box.attrib for box in rectangles}


def texts(svg):
    return [text.text for text in svg.findall("{*}text")]


def test_panels_share_the_time_axis_and_arrows_join_rows():
    rows = [Row("0", [Bar(0, 2, "forward", "a")]), Row("1", [Bar(3, 4, "forward", "b")])]
    ideal = Panel("ideal", [Row("a longer label", [Bar(3, 8, "update", "c")])])
    svg = render(Panel("measured", rows, [Arrow(0, 0, 1, 3)]), ideal, unit="ms")
    a, b, c = (boxes(svg)[name] for name in ("forward a", "forward b", "update c"))
    assert b["x"] == c["x"]
    assert float(a["y"]) < float(b["y"]) < float(c["y"])
    assert float(c["width"]) / float(a["width"]) == pytest.approx(5 / 2, rel=0.01)
    [arrow] = svg.findall("{*}line")
    for box, x, y in [(a, "x1", "y1"), (b, "x2", "y2")]:
        assert arrow.get(x) == box["x"]
        assert 0 < float(arrow.get(y)) - float(box["y"]) < float(box["height"])
    assert {"measured", "ideal", "8 ms"} <= set(texts(svg))
    assert set(texts(svg)) & set(COLOURS) == {"forward", "update"}


def test_text_is_escaped_and_a_tiny_span_is_visible_without_its_label():
    spans = [Bar(5, 5, "reduce", "tiny"), Bar(0, 9, "compile", "<lambda> & é")]
    svg = render(Panel("a < b", [Row("'&'", spans)]))
    assert {"a < b", "'&'", "<lambda> & é"} <= set(texts(svg))
    assert "tiny" not in texts(svg)
    assert list(boxes(svg))[-1] == "reduce tiny"
    assert float(boxes(svg)["reduce tiny"]["width"]) > 0


def test_a_timeline_without_spans_is_drawn():
    assert "rank 0" in texts(render(Panel("idle", [Row("rank 0", [])])))


@pytest.mark.parametrize(
    ("span", "arrows", "text"),
    [
        (Bar(0, 1, "nap"), [], "kind must be one of"),
        (Bar(2, 1, "forward"), [], "not end before it starts"),
        (Bar(0, float("nan"), "forward"), [], "finite times"),
        (Bar(0, 1, "forward"), [Arrow(0, 0, 1, 1)], "has 1 rows"),
    ],
)
def test_bad_input(span, arrows, text):
    with pytest.raises(ValueError, match=text):
        draw([Panel("panel", [Row("row", [span])], arrows)])
