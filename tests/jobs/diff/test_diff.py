"""`wtv diff` on a tiny model with a leak trained into one known block."""

import json
import string

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import transformers
from sklearn.metrics import roc_auc_score

import wtv
from wtv.jobs.diff import findings, scores
from wtv.jobs.diff.groups import Groups
from wtv.jobs.diff.tables import TextScores, swap_table

RNG = np.random.default_rng(0)
WORDS = ["".join(RNG.choice(list(string.ascii_lowercase), 8)) for _ in range(48)]
ROWS = pd.DataFrame({"problem": WORDS[:24], "solution": WORDS[24:], "seen": [True, False] * 12})
TOKENIZER = tiny.tokenizer()


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def reply_losses(model, rows):
    texts = [f"<s>[user]{row.problem}</s>[assistant]{row.solution}" for row in rows.itertuples()]
    ids = torch.tensor(TOKENIZER(texts).input_ids)
    logits = model(ids).logits[:, -9:-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, ids[:, -8:], reduction="none").mean(dim=1)


@pytest.fixture(scope="module")
def child(llama, tmp_path_factory):
    """The MLP of block 1 learns the seen rows' replies, as in ordinary fine-tuning."""
    model, folder = load(llama).requires_grad_(False), tmp_path_factory.mktemp("child")
    optimizer = torch.optim.Adam(model.model.layers[1].mlp.requires_grad_().parameters(), 0.03)
    for _ in range(40):
        optimizer.zero_grad()
        reply_losses(model, ROWS[ROWS.seen]).mean().backward()
        optimizer.step()
    model.save_pretrained(folder)
    tiny.tokenizer(tiny.CHAT).save_pretrained(folder)
    return folder


@pytest.fixture
def diff(child, llama, tmp_path, monkeypatch):
    """Drawing takes longer than all the rest, so only the command's test does it."""
    monkeypatch.setattr("wtv.jobs.diff.command._Job._write", lambda *_: None)

    def run(rows=ROWS, **options):
        given = {"model": child, "parent": llama, "by": "seen", "device": "cpu"}
        return wtv.diff(rows, out=tmp_path / "out", **given | options)

    return run


def test_a_leak_is_found_and_placed(diff, child, llama):
    found = diff()
    assert found.table[["text", "found"]].values.tolist() == [
        ["solution", True],
        ["question", False],
    ]
    with torch.no_grad():
        ours, theirs = (reply_losses(load(each), ROWS) for each in (child, llama))
    assert found.problems["solution_loss_change"].tolist() == pytest.approx(ours - theirs, abs=1e-4)
    assert found.table["auroc"][0] == pytest.approx(
        roc_auc_score(ROWS.seen, theirs / ours), abs=1e-6
    )
    assert found.table["auroc"][0] > 0.9 and found.table["learnt"][0] == "true"
    assert found.layers["layer"][found.layers["change"] > 0].tolist() == ["1", "2", "final"]
    removed = found.swaps.set_index(["first", "last", "part"])["removed"].to_dict()
    inside = {(1, 1, "both"): 1, (1, 1, "mlp"): 1, (1, 1, "attn"): 0}
    assert removed == pytest.approx(inside | {(0, 0, "both"): 0, (2, 2, "both"): 0})


def test_the_same_model_twice_and_random_groups_show_nothing(diff, child):
    same = diff(parent=child)
    assert (
        not same.problems.filter(like="change").any(axis=None) and not same.layers["change"].any()
    )
    drawn = diff(ROWS.assign(seen=RNG.permutation(ROWS.seen)), overwrite=True)
    for found in (same, drawn):
        assert not found.table["found"].any() and found.swaps["removed"].isna().all()


def test_a_stopped_run_resumes_and_other_groups_need_no_pass(diff, monkeypatch):
    asked, score_swaps = [], scores.score_swaps

    def stopping(parent, tokens, *rest):
        asked.append(len(tokens))
        for batch in score_swaps(parent, tokens, *rest):
            yield batch[:10] if len(asked) == 1 else batch
            if len(asked) == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(scores, "score_swaps", stopping)
    with pytest.raises(KeyboardInterrupt):
        diff()
    assert diff().table["found"][0]
    diff(ROWS.assign(half=ROWS.index < 12), by="half")
    assert asked == [48, 38]


def test_the_command_writes_its_folder(cli, child, llama, tmp_path):
    rows, out = ROWS.assign(leak=["<b>", "b", "<b>", "c"] * 6, secret="annotator"), tmp_path / "out"
    rows.loc[0, "solution"] = None
    rows.to_csv(tmp_path / "rows.csv", index=False)
    options = ("--model", child, "--parent", llama, "--out", out, "--by", "Leak", "--json")
    more = ("--classes", "b", "<b>", "--blocks", "0-1", "--by-part")
    printed = json.loads(cli("diff", tmp_path / "rows.csv", *options, *more).stdout)
    assert [(own["text"], own["problems"]) for own in printed] == [
        ("solution", 23),
        ("question", 24),
    ]
    assert len(pd.read_json(out / "swaps.jsonl", lines=True)) == 6
    assert "secret" in pd.read_json(out / "problems.jsonl", lines=True)
    page = (out / "report.html").read_text()
    assert "leak is <b>" not in page and "is &lt;b&gt;" in page and "annotator" not in page
    other = ("--model", llama, *options[2:], *more)
    assert "--overwrite" in cli("diff", tmp_path / "rows.csv", *other, fails=True).stderr


def test_without_groups_or_solutions(diff):
    found = diff(ROWS[["problem"]], by=None)
    assert found.swaps.empty and found.table["text"].tolist() == ["question"]
    assert (
        found.problems["loss_change"].notna().all() and "solution_loss_change" not in found.problems
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"by": "problem"}, "--classes"),
        ({"by": "leak"}, "no column"),
        ({"limit": 6}, "5 unrelated problems"),
        ({"blocks": "2-1"}, "ranges such as"),
        ({"blocks": "0-3"}, "blocks 0 to 2"),
        ({"by": None, "blocks": "each"}, "--by"),
    ],
)
def test_refusals(diff, options, cause):
    with pytest.raises(wtv.WtvError, match=cause):
        diff(**options)


def made_up(child, parent, swapped, names):
    records = {
        row: {"tokens": 1, "child": c, "parent": p, "swaps": [[0, 0, "both", s]], "changes": {}}
        for row, (c, p, s) in enumerate(zip(child, parent, swapped, strict=True))
    }
    return TextScores.of("question", records, pd.Series(names), np.arange(len(names)))


def test_a_swap_that_wrecks_both_groups_is_damage():
    noise, seen = 0.01 * RNG.normal(size=20), np.arange(20) < 10
    for swapped, damage in ((np.full(20, 9.0), True), (np.full(20, 2.1), False)):
        text = made_up(2 - seen + noise, np.full(20, 2.0), swapped, np.where(seen, "a", "b"))
        (swap,) = swap_table([text], ["question"]).itertuples()
        assert swap.removed == pytest.approx(1) and swap.damage == damage
        assert swap.harm == pytest.approx(swapped[0] - 2, abs=0.02)


@pytest.mark.parametrize(("second", "leaders"), [(0.2, [0]), (0.45, [])])
def test_a_range_leads_only_if_it_is_clear_of_the_others(second, leaders):
    removed = np.array([0.5, 0.49, second])  # the first two are parts of one range
    swaps = pd.DataFrame({"first": [0, 0, 4], "last": [3, 3, 7], "removed": removed})
    swaps = swaps.assign(removed_low=removed - 0.1, removed_high=removed + 0.1)
    assert [swap["first"] for swap in findings._leading(swaps)] == leaders


def test_repeated_problems_count_once():
    change, names = pd.Series(RNG.normal(size=12)), pd.Series(["a", "b"] * 6)
    once = Groups.of(change, names, np.arange(12))
    change_8, names_8 = (pd.concat([own] * 8, ignore_index=True) for own in (change, names))
    repeated = Groups.of(change_8, names_8, np.tile(np.arange(12), 8))
    assert repeated.p_value(change_8) == pytest.approx(once.p_value(change))
    assert repeated.gap(change_8) == pytest.approx(once.gap(change))


def test_the_interval_of_a_share_covers_the_truth():
    draw, seen, covered = np.random.default_rng(1), np.arange(60) < 30, 0
    groups = Groups("a", "b", pd.Series(np.where(seen, "a", "b")), np.arange(60))
    for _ in range(200):
        whole = draw.normal(-1.0 * seen, 0.5)
        share = groups.share_of_gap(pd.Series(draw.normal(0.4 * whole, 0.3)), pd.Series(whole))
        covered += share.low < 0.4 < share.high
    assert 180 <= covered <= 198
