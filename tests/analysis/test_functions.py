"""Each analysis as a function, and all of them together."""

import json

import numpy as np
import pandas as pd
import pytest
from planted import planted, save

import wtv
from wtv.analysis.survey import SurveyOptions, survey
from wtv.labels.load import load_labels

CALLS = {
    "probe": {"target": "domain"},
    "dim": {"eps": 0.9},
    "pca": {"k": 3},
    "map": {"colour": "domain"},
    "cluster": {},
    "isotropy": {},
    "topology": {"sample": 30, "nulls": 2},
    "compare": {},
}


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    rows, states = planted(60)
    noise = np.random.default_rng(1).normal(size=(4, 60, 12)).astype(np.float32)
    parts = {"1.attn": noise[0], "1.mlp": noise[1], "2.attn": noise[2], "2.mlp": noise[3]}
    order = ["0", "1.attn", "1.mlp", "1", "2.attn", "2.mlp", "2"]
    layers = {name: (states | parts)[name] for name in order}
    return save(tmp_path_factory.mktemp("functions") / "d.h5", rows, layers)


@pytest.mark.parametrize("name", CALLS)
def test_a_functions_table_and_findings_are_the_commands(cli, dump, name):
    options = CALLS[name]
    flags = [word for key, value in options.items() for word in (f"--{key}", value)]
    printed = cli(name, dump, *["-k" if word == "--k" else word for word in flags], "--json")
    with wtv.open(dump) as opened:
        found = getattr(wtv, name)(opened, **options)
        assert opened.states("0", "mean").shape == (60, 12)  # it is still open
    with_none = found.table.astype(object).where(found.table.notna(), None)
    assert json.loads(printed.stdout) == with_none.to_dict("records")
    assert found.findings and all(finding in printed.stderr for finding in found.findings)
    assert found.findings[0] in repr(found) and found.figure().axes


def test_a_blocks_parts_get_curves_of_their_own(dump):
    figure = wtv.probe(dump, target="domain").figure()
    layers = [[tick.get_text() for tick in axes.get_xticklabels()] for axes in figure.axes[::2]]
    assert layers == [["0", "1", "2"], ["1", "2"], ["1", "2"]]
    assert "attention" in figure.axes[2].get_title() and "MLP" in figure.axes[4].get_title()
    assert wtv.map(dump, layer="1.mlp").drawn.layer == "1.mlp"


def test_labels_may_be_a_data_frame(dump):
    labels = pd.DataFrame({"id": [f"p{n}" for n in range(60)], "first": np.arange(60) % 3 == 0})
    assert wtv.probe(dump, labels=labels, target="first", layers=1).table["score"][0] == 1
    assert len(wtv.dim(dump, labels=labels, by="first", layers=1).table) == 2
    assert "first" in wtv.map(dump, labels=labels, colour="first").table


def test_findings_claim_a_lead_only_where_there_is_one(dump):
    found = wtv.probe(dump, target="domain").findings
    assert "best at layer 1: its accuracy is 1.000" in found[0] and "1 of the 7 layers" in found[1]
    assert "at none of the 2 layers" in wtv.probe(dump, target="domain", layers="0,2").findings[1]


def test_the_survey_gives_what_each_function_gives(dump):
    with wtv.open(dump) as opened:
        options = SurveyOptions(opened.layers, "1", "mean", targets=["domain", "difficulty", "id"])
        found = survey(opened, load_labels(opened), options)
    for ours, alone in [
        (found.dimension, wtv.dim(dump)),
        (found.similarity, wtv.compare(dump)),
        (found.clusters, wtv.cluster(dump)),
        (found.probes["domain"], wtv.probe(dump, target="domain")),
        (found.probes["difficulty"], wtv.probe(dump, target="difficulty")),
    ]:
        pd.testing.assert_frame_equal(ours.table, alone.table)
        assert ours.findings == alone.findings
    table = found.isotropy.table
    pd.testing.assert_frame_equal(table, wtv.isotropy(dump).table[table.columns])
    assert "two classes of id" in str(found.probes["id"])
    for drawn in found.maps:
        scores = wtv.pca(dump, k=2, layer=drawn.layer).scores[["pc1", "pc2"]]
        places = wtv.map(dump, layer=drawn.layer).table[["x", "y"]]
        turned = np.sort(np.abs(drawn.map.coordinates))
        np.testing.assert_array_equal(turned, np.sort(np.abs(places)))
        np.testing.assert_allclose(scores, places, atol=1e-4)


def test_the_maps_of_a_report_do_not_flip_between_layers(tmp_path):
    rows, states = planted(60)
    places = states["0"] * np.r_[5, 4.5, np.ones(10)]
    layers = {"0": -places, "1": places, "2": places * np.r_[-1, 2, np.ones(10)]}
    with wtv.open(save(tmp_path / "d.h5", rows, layers)) as opened:
        maps = survey(opened, load_labels(opened), SurveyOptions(opened.layers, "1", "mean")).maps
        np.testing.assert_array_equal(maps[1].map.coordinates, wtv.map(opened).table[["x", "y"]])
    for drawn in (maps[0], maps[2]):
        agreement = np.corrcoef(drawn.map.coordinates.T, maps[1].map.coordinates.T)
        assert np.diag(agreement, 2).min() > 0.7
        variances = drawn.map.coordinates.var(axis=0)
        assert drawn.map.shares[0] / drawn.map.shares[1] == pytest.approx(
            np.divide(*variances), 1e-3
        )


@pytest.mark.parametrize("is_templated", [True, False])
def test_clusters_that_are_just_templates_say_so_and_their_legend_fits(tmp_path, is_templated):
    rows, states = planted(120, width=24)
    if is_templated:
        rows = [row | {"problem": f"{n} {rows[n % 24]['problem']}"} for n, row in enumerate(rows)]
    dump = save(tmp_path / "d.h5", rows, {"0": states["0"] + 30 * np.eye(24)[np.arange(120) % 24]})
    found = wtv.cluster(dump, k=24)
    assert found.is_wordings == ("only repeat the problems' wordings" in found.findings[0])
    assert found.is_wordings == is_templated
    if is_templated:
        figure = found.figure()
        assert not figure.axes[0].get_legend() and len(figure.axes[0].texts) == 24
    else:
        figure = wtv.cluster(dump, k=15).figure()
        figure.draw_without_rendering()
        legend = figure.axes[0].get_legend().get_window_extent()
        assert not legend.overlaps(figure.axes[-1].get_tightbbox())
