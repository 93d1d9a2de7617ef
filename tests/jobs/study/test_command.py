"""The whole study."""

import json

import pytest
import tiny
from fake_engines import engine

import wtv
from wtv.engine.model import loading
from wtv.jobs.study import stages
from wtv.problems.loading import read_table

PROBLEMS = "problem,answer\nTom has 7 hats. How many?,7\nWhat is 1 + 1?,2\nFind $x$ if $x+1=3$.,2\n"


@pytest.fixture
def command(tmp_path):
    model = tiny.save_model(tmp_path / "model", "llama", chat=tiny.CHAT)
    (tmp_path / "in.csv").write_text(PROBLEMS)
    options = ["--max-new-tokens", 3, "--completion-tokens", 2, "--out", tmp_path / "study"]
    return ["study", tmp_path / "in.csv", "--model", model, *options]


@pytest.mark.slow
def test_a_stopped_study_resumes_with_one_prompt(cli, command, tmp_path, monkeypatch):
    folder, loads, load = tmp_path / "study", [], loading.load_weights

    def stop(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(stages, "grade", stop)
        said = cli(*command, fails=True).stderr
    assert said.index("0 of the 3 problems can show a method") < said.index("answers.jsonl")
    assert "resumes" in said
    first = (folder / "answers.jsonl").read_text().splitlines(keepends=True)[:3]
    (folder / "answers.jsonl").write_text("".join(first))
    assert "differs in the samples" in cli(*command, "-n", 2, fails=True).stderr
    monkeypatch.setattr(loading, "load_weights", lambda *given: loads.append(1) or load(*given))
    result = cli(*command, "--completion-tokens", 1, "--json")  # that stage has not begun
    answers = read_table(folder / "answers.jsonl")
    assert len(answers) == len(read_table(folder / "variants.jsonl")) and len(loads) == 1

    tokenizer = tiny.tokenizer()
    with wtv.open(folder / "variants.h5") as dump:
        seen = [tokenizer.decode(dump.token_ids(row)) for row in range(len(dump))]
    assert seen == answers.model_prompt.tolist() and "boxed" in seen[0]
    assert json.loads(result.stdout)[0] | {"median_exposure": 0} == {
        "place": "unsolved",
        "problems": 3,
        "median_exposure": 0,
    }
    places = read_table(folder / "places.jsonl")
    assert places[["exposure", "answer_logp"]].notna().all(axis=None)
    # Before any of the response, the trace asks what the lens asks.
    start = read_table(folder / "trace.jsonl").query("kept == 0").set_index("id").logp_reference
    assert start[places.id].tolist() == pytest.approx(places.answer_logp.tolist(), abs=1e-3)
    page = (folder / "report.html").read_text()
    assert "Through the layers" in page and "nan%" not in page
    for said in (page.split("</header>")[0], result.stderr):
        assert "too few results to conclude anything" in said and "Cannot tell" in said
        assert "The limit of 3 tokens cut off" in said


def test_a_study_spares_other_files(cli, command, tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    (folder / "answers.jsonl").write_text('{"problem": "Mine?", "answer": 1}\n')
    assert "but no study" in cli(*command, fails=True).stderr
    own = ["study", folder / "answers.jsonl", *command[2:], "--overwrite"]
    assert "would write over" in cli(*own, fails=True).stderr
    assert "needs reference answers" in cli(*command, "--column", "answer=", fails=True).stderr
    assert [path.name for path in folder.iterdir()] == ["answers.jsonl"]


@pytest.mark.slow
def test_published_pairs_and_problems_without_variants(cli, command, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text(
        "question,answer,seed_question,seed_answer,seed_solution\n"
        "Two and 3?,5,One and 3?,4,Add.\nSix and 3?,9,One and 3?,4,Add.\n"
    )
    cli(*command, "-n", 2)
    (row,) = read_table(tmp_path / "study" / "places.jsonl").to_dict("records")
    assert (row["problem"], row["samples"], row["changed_variants"]) == ("One and 3?", 2, 2)
    assert row["solution_tokens"] == 4
    source.write_text("problem,answer\n一加一？,2\n")
    model = wtv.load_model(tmp_path / "model", device="cpu")
    options = {"out": tmp_path / "study", "max_new_tokens": 2, "overwrite": True}
    assert wtv.study(source, model=model, **options).surface_variants.tolist() == [0]


def test_a_problem_with_no_room_for_the_cue_is_refused_before_any_answer(cli, command, tmp_path):
    context = wtv.load_model(tmp_path / "model", device="cpu").context
    (tmp_path / "in.csv").write_text(f"problem,answer\n{'加' * ((context - 30) // 3)},7\n")
    assert "With the cue" in cli(*command, "--instruction", "", fails=True).stderr
    assert not list((tmp_path / "study").iterdir())


@pytest.mark.slow
def test_at_a_server_it_runs_what_needs_no_states_and_says_so(cli, command, tmp_path):
    here, there = tmp_path / "study", tmp_path / "served"
    cli(*command, "--layers", "0")
    with engine("vllm", tmp_path / "model") as server:
        cli(*command, "--base-url", server.url, "--out", there)
    assert not list(there.glob("*.h5")) and not (there / "lens.jsonl").exists()
    assert "leaves out the lens" in (there / "report.html").read_text().split("</header>")[0]
    for name, column in (("places", "exposure"), ("trace", "logp_reference")):
        ours, theirs = (read_table(folder / f"{name}.jsonl")[column] for folder in (here, there))
        assert theirs.tolist() == pytest.approx(ours.tolist(), abs=1e-3)
