"""`wtv overlap` on files as labs keep them."""

import bz2
import csv
import gzip
import json
import lzma
import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from planted import records, words, write_jsonl

import wtv
from wtv.engine.model.source import open_model
from wtv.jobs.overlap import command, files
from wtv.jobs.overlap.embeddings import UNRELATED, similarities
from wtv.jobs.overlap.layouts import text_of
from wtv.options import ModelOptions

BAKERY = (
    "A bakery packs 1,250 muffins into cartons of 25 and sells each carton for $14.\n"
    "After paying $135 for the flour, how much money does the bakery keep?"
)
RETOLD = (
    "Rosa's shop has 1250 cupcakes, which go into boxes holding twenty-five apiece. A box brings "
    "in $14, and the ingredients cost $135. What amount is left for the shop?"
)
FERRY = "A ferry crosses a harbour 9 times daily, carrying 48 cyclists. How many cyclists cross?"
ORCHARD = "An orchard grows 63 walnut trees beside 17 chestnut trees. How many trees stand there?"
BENCHMARK = [
    {"id": name, "problem": text, "answer": answer}
    for name, text, answer in (("b", BAKERY, "565"), ("f", FERRY, "432"), ("o", ORCHARD, "80"))
]
SYSTEM = {"role": "system", "content": "You are a helpful tutor. Think step by step."}


def chat(problem, reply="I see."):
    turns = [{"role": "user", "content": problem}, {"role": "assistant", "content": reply}]
    return {"messages": [SYSTEM, *turns]}


def fillers(count=12):
    random = np.random.default_rng(0)
    return [f"{words(random)} é {n}?" for n in range(count)]


def found(result):
    hits = result.table[result.table["overlap"] != "none"]
    return {row.id: (row.overlap, row.row) for row in hits.itertuples()}


def test_each_kind_its_best_match_and_its_count(cli, tmp_path):
    texts = [*fillers(), RETOLD, FERRY.replace("48", "50"), f"Solve: {BAKERY}"]
    one = write_jsonl(tmp_path / "a.jsonl", map(chat, texts[:-1]))
    other = write_jsonl(tmp_path / "b.jsonl", map(chat, texts[-2:]))
    benchmark = write_jsonl(tmp_path / "bench.jsonl", [*BENCHMARK, BENCHMARK[0]])
    rows = records(cli, "overlap", benchmark, one, other)
    assert [[row[name] for name in ("overlap", "source", "row", "matches")] for row in rows] == [
        ["verbatim", str(other), 2, 2],
        ["other numbers", str(one), 14, 2],
        ["none", None, None, 0],
        ["verbatim", str(other), 2, 2],
    ]
    assert [row["match"] for row in rows[:3]] == [texts[-1], texts[-2], None]
    assert found(wtv.overlap(BENCHMARK, one))["b"] == ("reworded", 13)


REPLY = r"It is \boxed{7}."
TURNS = chat("P Q", REPLY)["messages"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS, "source": "a set", "input_ids": [1, 2]},
        {"messages": json.dumps(TURNS)},
        {"conversations": [{"from": "human", "value": "P Q"}, {"from": "gpt", "value": REPLY}]},
        [{"role": "user", "content": [{"type": "text", "text": "P Q"}]}, TURNS[2]],
        {"instruction": "P", "input": "Q", "output": REPLY},
        {"prompt": "P Q", "chosen": REPLY, "rejected": "No."},
        {"chosen": TURNS, "rejected": chat("P Q", "No.")["messages"]},
        {"query": "P Q", "response": REPLY, "original_question": BAKERY},
        {"text": f"P Q\nAnswer: {REPLY}", "id": "3"},
    ],
)
def test_a_layout_gives_its_prompt_and_its_solution(row):
    text = text_of(row)
    assert text.prompt.split() == ["P", "Q"] and text.solution.endswith(REPLY)
    assert REPLY in text.rest and BAKERY not in text.rest


def test_verls_answer_and_the_fields_that_the_user_names():
    row = {
        "prompt": chat(FERRY)["messages"][:2],
        "ability": "math",
        "reward_model": {"ground_truth": 7},
    }
    assert text_of(row)[:2] == (FERRY, "7")
    assert text_of({"source": FERRY, "target": "It is 432."})[:3] == (FERRY, "", "It is 432.")
    rows = [{"question": FERRY, "original_question": BAKERY}]
    assert list(found(wtv.overlap(BENCHMARK, rows))) == ["f"]
    assert list(found(wtv.overlap(BENCHMARK, rows, field="original_question"))) == ["b"]
    with pytest.raises(wtv.WtvError, match="qestion"):
        wtv.overlap(BENCHMARK, rows, field="qestion")


def test_training_data_in_memory():
    assert found(wtv.overlap(BENCHMARK, ["no match", FERRY])) == {"f": ("verbatim", 2)}
    frame = pd.DataFrame([chat("Make up a problem.", BAKERY)])
    assert found(wtv.overlap(BENCHMARK, frame)) == {"b": ("verbatim", 1)}


def write(path, texts):
    """The texts in the format that the name says. Returns the bytes before compression."""
    rows = [{"n": n, "question": text} for n, text in texts]
    kind = path.suffixes[0]
    if kind in (".parquet", ".arrow"):
        table = pa.Table.from_pylist(rows).replace_schema_metadata({"made": "here"})
        if kind == ".parquet":
            return pq.write_table(table, path, row_group_size=2, compression="zstd")
        with pa.ipc.new_stream(path, table.schema) as writer:
            return writer.write_table(table)
    if kind == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            return csv.writer(file).writerows([("n", "question"), *texts])
    text = {
        ".jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows),
        ".json": json.dumps({"data": rows} if "wrapped" in path.name else rows, indent=1),
        ".txt": "".join(text + "\n" for _, text in texts),
    }[".jsonl" if "lines" in path.name else kind]
    compress = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
    compress[".zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
    path.write_bytes(compress.get(path.suffix, bytes)(text.encode()))
    return None


def content(path):
    if path.suffix in (".parquet", ".arrow"):
        table = pq.read_table(path) if path.suffix == ".parquet" else pa.ipc.open_stream(path)
        return table.schema.metadata, getattr(table, "read_all", lambda: table)().to_pylist()
    with pa.input_stream(path) if path.suffix != ".xz" else lzma.open(path) as file:
        return file.read()


NAMES = "a.jsonl a.jsonl.gz a.jsonl.zst a.jsonl.xz a.json.bz2 wrapped.json lines.json.gz"


@pytest.mark.parametrize("name", [*NAMES.split(), "a.parquet", "a.arrow", "a.csv", "a.txt"])
def test_clean_drops_the_matches_and_changes_nothing_else(name, tmp_path, monkeypatch):
    """Small pieces, so that rows are numbered across them."""
    monkeypatch.setattr(files, "PIECE_BYTES", 301)
    others = fillers()
    texts = list(enumerate([FERRY, *others[:8], ORCHARD, *others[8:], RETOLD]))
    write(tmp_path / name, texts)
    write(tmp_path / f"wanted-{name}", [each for each in texts if each[1] in others])
    result = wtv.overlap(BENCHMARK, tmp_path / name, clean=tmp_path / "clean")
    assert found(result) == {"b": ("reworded", 15), "f": ("verbatim", 1), "o": ("verbatim", 10)}
    assert content(tmp_path / "clean" / name) == content(tmp_path / f"wanted-{name}")
    assert found(wtv.overlap(BENCHMARK, tmp_path / "clean")) == {}


def test_a_problem_over_several_lines_of_a_text_file(tmp_path):
    (tmp_path / "book.txt").write_text(f"Chapter one\n\n{BAKERY}\n\nThe end\n")
    result = wtv.overlap(BENCHMARK, tmp_path / "book.txt", clean=tmp_path / "clean")
    assert found(result) == {"b": ("verbatim", 3)}
    assert (tmp_path / "clean/book.txt").read_text() == "Chapter one\n\n\nThe end\n"


def test_damage_is_named_and_the_rest_is_searched(tmp_path):
    data = tmp_path / "data"
    (data / "more").mkdir(parents=True)
    lines = [b'{"text": "cut', b"", b"\xff\xfe", json.dumps(chat(FERRY)).encode()]
    (data / "more/a.jsonl").write_bytes(b"\n".join(lines))
    whole = gzip.compress("".join(json.dumps(t) + "\n" for t in fillers(9000)).encode())
    (data / "b.jsonl.gz").write_bytes(whole[:-50])
    (data / "c.parquet").write_bytes(b"PAR1")
    result = wtv.overlap(BENCHMARK, data, clean=tmp_path / "clean")
    said = " ".join(result.findings)
    assert found(result) == {"f": ("verbatim", 4)}
    assert all(each in said for each in ("a.jsonl, row 1;", "a.jsonl, row 3", "b.jsonl", "c.parq"))
    assert [path.name for path in (tmp_path / "clean").rglob("[!.]*.*")] == ["a.jsonl"]
    assert (tmp_path / "clean/more/a.jsonl").read_bytes() == b"\n".join([*lines[:3], b""])


def test_data_without_text_is_refused(tmp_path):
    with pytest.raises(wtv.WtvError, match="no text"):
        wtv.overlap(BENCHMARK, write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6]}]))
    with pytest.raises(wtv.WtvError, match="does not exist"):
        wtv.overlap(BENCHMARK, [str(tmp_path / "a.jsonl"), str(tmp_path / "typo.jsonl")])


def test_no_file_of_the_users_is_replaced(tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [chat(FERRY)])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/a.jsonl").write_text("mine")
    for options in ({"clean": tmp_path}, {"out": data}, {"clean": tmp_path / "mine"}):
        with pytest.raises(wtv.WtvError):
            wtv.overlap(BENCHMARK, data, overwrite=True, **options)
    wtv.overlap(BENCHMARK[:1], data, clean=tmp_path / "clean")
    with pytest.raises(wtv.WtvError, match="exists"):
        wtv.overlap(BENCHMARK, data, clean=tmp_path / "clean")
    assert data.read_text() == (tmp_path / "clean/a.jsonl").read_text() != ""
    assert (tmp_path / "mine/a.jsonl").read_text() == "mine"


def test_a_stopped_search_resumes_and_sees_a_changed_file(tmp_path, monkeypatch):
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [chat(FERRY)]) for n in range(4)]
    searched, search = [], command.search

    def stopping(*arguments):
        searched.append(paths.index(type(tmp_path)(arguments[-1].path)))
        if searched == [0, 1, 2]:
            raise KeyboardInterrupt
        return search(*arguments)

    monkeypatch.setattr(command, "search", stopping)
    with pytest.raises(KeyboardInterrupt):
        wtv.overlap(BENCHMARK, paths, out=tmp_path / "labels.jsonl")
    write_jsonl(paths[1], [chat(BAKERY)])
    result = wtv.overlap(BENCHMARK, paths, out=tmp_path / "labels.jsonl")
    assert searched[3:] == [1, 2, 3] and result.table["matches"].tolist() == [1, 3, 0]
    assert not list(tmp_path.glob("*.partial"))


def test_the_result_serves_as_labels_and_its_page_keeps_text_as_text(tmp_path):
    labels, page = tmp_path / "labels.jsonl", tmp_path / "page.html"
    wtv.overlap(BENCHMARK, [f"<script>x()</script> {FERRY}"], out=labels, report=page)
    assert "&lt;script&gt;x()" in page.read_text() and "<script>x()" not in page.read_text()
    answers = [row | {"model_generation": "", "correct": row["id"] == "f"} for row in BENCHMARK]
    table = wtv.accuracy(write_jsonl(tmp_path / "g.jsonl", answers), labels=labels, by="overlap")
    accuracy = dict(zip(table["group"], table["accuracy"], strict=True))
    assert (accuracy["verbatim"], accuracy["none"]) == (1, 0)


@pytest.mark.parametrize(("similarity", "kept"), [(0.0, 1), (0.9, 2)])
def test_embeddings_decide_the_doubtful_pairs_alone(similarity, kept, llama, tmp_path, monkeypatch):
    doubtful = "Each of 9 buses takes 48 pupils to school daily. How many pupils ride?"
    asked = []

    def similarities(source, pairs):
        asked.extend(pairs)
        return ((pair, similarity) for pair in pairs)

    monkeypatch.setattr(command, "similarities", similarities)
    data = write_jsonl(
        tmp_path / "a.jsonl", [chat(doubtful, "#### 432"), chat(ORCHARD), chat("Hi")]
    )
    result = wtv.overlap(BENCHMARK, data, model=llama, clean=tmp_path / "clean")
    assert asked == [(FERRY, doubtful)] and len(found(result)) == kept
    assert len((tmp_path / "clean/a.jsonl").read_text().splitlines()) == 3 - kept


def test_a_similarity_is_the_cosine_of_mean_states_above_that_of_unrelated_problems(llama, out):
    model = wtv.load_model(llama)
    wtv.extract([FERRY, ORCHARD, *UNRELATED], model=model, out=out, pool="mean", prompt="raw")
    with wtv.open(out) as dump:
        states = dump.states(dump.layers[-1], pool="mean")
    ferry, orchard, *others = states / np.linalg.norm(states, axis=1, keepdims=True)
    usual = np.mean([one @ other for one, other in combinations(others, 2)])
    wanted = (ferry @ orchard - usual) / (1 - usual)
    got = similarities(open_model(model, ModelOptions()), [(FERRY, FERRY), (FERRY, ORCHARD)])
    assert [value for _, value in got] == pytest.approx([1, wanted], abs=1e-4)


@pytest.mark.slow
def test_several_cores_and_no_torch(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", map(chat, [*fillers(40), FERRY]))
    code = f"""import sys, wtv
from wtv.jobs.overlap import command, files
command.PIECE_BYTES = files.PIECE_BYTES = 2000
table = wtv.overlap({BENCHMARK}, {str(tmp_path / "a.jsonl")!r}).table
print(table["row"][1], "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "41 False\n"


def test_the_aime_problems_that_were_mixed_into_a_real_training_set(shared):
    training = shared / "training/openr1-easy.parquet"
    table = wtv.overlap(shared / "problems/aime-2025.jsonl", training).table
    sources = pq.read_table(training, columns=["data_source"])["data_source"].to_pylist()
    assert table["overlap"].value_counts().to_dict() == {"verbatim": 15, "none": 15}
    assert {sources[row - 1] for row in table["row"].dropna()} == {"aime25"}
