"""The whole study."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from fake_engines import engine

import wtv
from wtv.engine.model import loading
from wtv.jobs.handle.local import LocalHandle
from wtv.jobs.study import stages
from wtv.jobs.study.result import Study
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
    assert "differs in the stop" in cli(*command, "--stop", "x", fails=True).stderr
    monkeypatch.setattr(loading, "load_weights", lambda *given: loads.append(1) or load(*given))
    result = cli(*command, "--completion-tokens", 1, "--json")  # that stage has not begun
    answers = read_table(folder / "answers.jsonl")
    assert len(answers) == len(read_table(folder / "variants.jsonl")) and len(loads) == 1

    tokenizer = tiny.tokenizer()
    with wtv.open(folder / "problems.h5") as dump:
        seen = [tokenizer.decode(dump.token_ids(row)) for row in range(len(dump))]
    originals = answers[answers.perturbation_type == "original"]
    assert seen == originals.model_prompt.tolist() and "boxed" in seen[0]
    assert result.stderr.index("too few results") < result.stderr.index("Stage 3 of 7")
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


@pytest.mark.slow
def test_a_changed_option_makes_again_only_what_depends_on_it(tmp_path, llama, monkeypatch):
    folder, asked, generate = tmp_path / "study", [], LocalHandle.generate
    rows = [
        {"problem": f"Tom has {n} hats. Ann has none. How many?", "answer": n, "leaked": n == 3}
        for n in (3, 4, 5)
    ]
    model, judge = (wtv.load_model(llama, device="cpu") for _ in range(2))

    def watched(handle, queries, *more):
        if handle.source.load() is model:
            asked.extend(tuple(query.prompt) for query in queries.values())
        return generate(handle, queries, *more)

    def remade(**options):
        before = {path.name: path.stat().st_mtime_ns for path in folder.glob("*.*")}
        usual = {"max_new_tokens": 2, "layers": "0", "skip": "states", "parts": "problem"}
        wtv.study(rows, model=model, out=folder, **usual | options)
        now = {path.name: path.stat().st_mtime_ns for path in folder.glob("*.jsonl")}
        changed = {name.removesuffix(".jsonl") for name in now if now[name] != before.get(name)}
        return changed - {"variants", "places"}

    monkeypatch.setattr(LocalHandle, "generate", watched)
    monkeypatch.setattr("wtv.jobs.study.run.write_study_page", lambda *_: None)
    assert remade(limit=2, kinds="names", skip="audit,inside") == {"answers", "graded"}
    assert remade(limit=2, kinds="names") == {"scores", "trace", "lens", "depths"}
    assert remade(limit=2, kinds="names") == set()
    assert remade(limit=2, kinds="names", judge=judge) == {"graded", "scores"}
    assert "answers" in remade(kinds="clause,names", variants=2, skip="audit,inside")
    graded = read_table(folder / "graded.jsonl")
    assert len(asked) == len(set(asked)) == len(graded) > 9
    assert graded.leaked.tolist() == (graded.original_answer == 3).tolist()
    assert read_table(folder / "places.jsonl").leaked.tolist() == [True, False, False]
    remade(kinds="clause,names", variants=2, skip="audit,inside", max_new_tokens=4)
    longer = read_table(folder / "graded.jsonl").model_token_ids
    assert [ids[:2] for ids in longer] == graded.model_token_ids.tolist()
    assert len(asked) == len(set(asked)) and max(map(len, longer)) == 4
    with pytest.raises(wtv.WtvError, match="that this run lacks"):
        remade(where="leaked=true")
    assert len(read_table(folder / "graded.jsonl")) == len(graded)


@pytest.mark.slow
def test_a_released_study_opens_whole_and_resumes_with_its_answers(tmp_path):
    released = Path(__file__).parents[2] / "released"
    folder = shutil.copytree(released / "v3" / "study", tmp_path / "study")
    found, stored = Study.open(folder), read_table(folder / "places.jsonl")
    assert set(stored) <= set(found.table) and found.table.place.tolist() == stored.place.tolist()
    assert found.table.exposure.tolist() == stored.exposure.tolist()
    assert found.audit.verdict == "cannot tell" and len(found.lens.problems) == len(stored)
    assert len(found.trace.table) == len(read_table(folder / "trace.jsonl"))
    before = read_table(folder / "answers.jsonl").model_generation.tolist()
    options = {"max_new_tokens": 5, "layers": "0", "skip": "audit,inside", "device": "cpu"}
    wtv.study(released / "problems.jsonl", model=released / "model", out=folder, **options)
    graded = read_table(folder / "graded.jsonl")
    assert graded.query("id == original_id").model_generation.tolist() == before
    with pytest.raises(wtv.WtvError, match="no finished study"):
        Study.open(tmp_path)


def test_a_study_spares_other_files(cli, command, tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    (folder / "answers.jsonl").write_text('{"problem": "Mine?", "answer": 1}\n')
    for more in ([], ["--overwrite"]):
        assert "will not replace" in cli(*command, *more, fails=True).stderr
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
