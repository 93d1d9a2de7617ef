"""Other tools' searches, run by the Python of an environment that has them.

    PYTHON scripts/experiments/overlap/peers.py TOOL BENCHMARK.jsonl FOLDER

The environment needs `decontaminate` (decon, for Python 3.12), `datatrove` with spaCy and
`xxhash<4`, and `lm-eval`. The benchmark's rows have `question` and `answer`. FOLDER holds JSONL
files whose rows have `messages`, or for decon `text`. It prints the core-seconds and the flagged
rows as JSON.
"""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

N = 13


def lm_eval(questions):
    """Its Janitor's normalisation and n-grams, without the slower search for their places."""
    from lm_eval.decontamination.janitor import Janitor, word_ngrams

    normal = Janitor(N).normalize_string
    known = {gram for text in questions for gram in word_ngrams(normal(text), N)}
    return lambda text: not known.isdisjoint(word_ngrams(normal(text), N))


def datatrove(questions):
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.text import ngrams, simplify_text

    own = NGramsDecontFilter(tempfile.gettempdir(), NGramsDecontConfig(n_grams=N))
    own._index_hashes = {  # its indexer needs lighteval's tasks
        own.hash_func(" ".join(gram)): "benchmark"
        for text in questions
        for gram in ngrams(own.tokenizer.word_tokenize(simplify_text(text)), N)
    }
    return lambda text: own.filter(Document(text, "")) is not True


def plain(questions):
    """The same filter as lm-eval's, written for speed: bytes, tuples and no loop in Python."""
    import string

    lower = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
    signs = string.punctuation.encode()

    def grams(text):
        words = text.encode().translate(lower, signs).split()
        return zip(*[words[n:] for n in range(N)], strict=False)

    known = {gram for text in questions for gram in grams(text)}
    return lambda text: not known.isdisjoint(grams(text))


def flagged_in(path):
    with path.open("rb") as file:
        texts = ("\n".join(m["content"] for m in json.loads(line)["messages"]) for line in file)
        return [row for row, text in enumerate(texts, 1) if is_flagged(text)]


def decon(problems, folder):
    import decon

    with tempfile.TemporaryDirectory() as scratch:
        evals, reports = Path(scratch, "evals"), Path(scratch, "reports")
        evals.mkdir()
        rows = (
            row | {"eval_key": "b", "split": "test", "eval_instance_index": n, "doc_id": n}
            for n, row in enumerate(problems)
        )
        lines = (json.dumps(row | {"fingerprint": str(row["doc_id"])}) + "\n" for row in rows)
        (evals / "b.jsonl").write_text("".join(lines))
        decon.detect(decon.Config(str(folder), str(evals), str(reports)))
        found = [json.loads(line) for path in reports.rglob("*.jsonl") for line in path.open()]
        return sorted({row["training_line"] + 1 for row in found})


if __name__ == "__main__":
    tool, folder = sys.argv[1], Path(sys.argv[3])
    problems = list(map(json.loads, Path(sys.argv[2]).read_text().splitlines()))
    with contextlib.redirect_stdout(sys.stderr):
        if tool != "decon":
            is_flagged = globals()[tool]([row["question"] for row in problems])
        start = sum(os.times()[:4])
        if tool == "decon":
            flagged = decon(problems, folder)
        else:
            flagged = [row for path in sorted(folder.glob("*.jsonl")) for row in flagged_in(path)]
    print("\n" + json.dumps({"seconds": sum(os.times()[:4]) - start, "flagged": flagged}))
