import numpy as np
import pandas as pd
import pytest

from wtv.analysis.map import map_figure
from wtv.analysis.places import PLACES
from wtv.errors import WtvError
from wtv.figures.colours import GREY, MEANINGS, NO_VALUE, class_colours, colour
from wtv.figures.style import heat_map, layer_curves, new_figure, render, save_figure
from wtv.labels.variables import as_variable

NOT_MATHTEXT = r"$\frac{1$ and $"


def drawing():
    figure, (left, right) = new_figure(1, 2)
    table = pd.DataFrame({"layer": ["embed", "0", "final"], "a": [1, 20, 300], "b": [2, None, 4]})
    layer_curves(left, table, {"a": "_private", "b": NOT_MATHTEXT}, "d", log=True)
    values = pd.DataFrame([[0.1, np.nan], [0.5, 0.9]], index=[NOT_MATHTEXT, "x"])
    heat_map(right, values, "share", cells=values.round(1))
    right.set_title(NOT_MATHTEXT)
    return figure


def test_users_text_stays_text_and_log_ticks_stay_readable():
    svg = render(drawing(), "svg").decode()  # each text is there as a comment
    assert svg.count(NOT_MATHTEXT) == 3
    assert "_private" in svg
    assert "<!-- 100 -->" in svg and "mathdefault" not in svg


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_the_ending_chooses_the_format(tmp_path, name, start):
    save_figure(drawing(), tmp_path / name, overwrite=False)
    assert (tmp_path / name).read_bytes().startswith(start)
    with pytest.raises(WtvError, match="--overwrite"):
        save_figure(drawing(), tmp_path / name, overwrite=False)


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(WtvError, match=".svg"):
        save_figure(new_figure()[0], tmp_path / "a.doc", overwrite=False)


def test_no_two_classes_share_a_colour():
    assert len({colour(index) for index in range(1000)} - {GREY, NO_VALUE}) == 1000


def test_a_sample_is_coloured_as_the_whole_is():
    variable = as_variable("kind", ["a", "a", "a", "b", "b", "c"])
    places = np.arange(6.0).reshape(3, 2)
    figure = map_figure(places, variable, title="", axis_labels="xy", rows=np.array([2, 3, 4]))
    legend = figure.axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["a (1)", "b (2)"]
    assert [dot.get_color() for dot in legend.legend_handles] == [colour(0), colour(1)]


def test_a_cluster_has_the_colour_of_its_number():
    clusters = as_variable("cluster", [11, 11, 11, 2, None], "category")
    assert class_colours(clusters) == {"2": colour(2), "11": colour(11)}


@pytest.mark.parametrize("dimensions", [2, 3])
def test_a_path_joins_its_places_in_order(dimensions):
    places = np.random.default_rng(0).standard_normal((5, dimensions))
    paths = [np.array([3, 0, 1]), np.array([2, 4])]
    figure = map_figure(places, None, title="", axis_labels="xyz"[:dimensions], paths=paths)
    for line, path in zip(figure.axes[0].lines, paths, strict=False):
        drawn = line.get_data_3d() if dimensions == 3 else line.get_data()
        np.testing.assert_array_equal(np.transpose(drawn), places[path])
    assert len(figure.axes[0].lines) == 3  # the last holds the rings at the ends


def test_a_figure_fits_a_papers_page():
    assert new_figure(1, 3)[0].get_figwidth() == 7


def test_every_place_of_a_study_has_a_colour_of_its_own():
    assert len({MEANINGS[place] for place in PLACES}) == len(PLACES)
