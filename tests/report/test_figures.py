import numpy as np
import pandas as pd
import pytest

from wtv.errors import WtvError
from wtv.figures.style import heat_map, layer_curves, new_figure, render, save_figure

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
