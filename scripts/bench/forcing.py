"""Time the lens, the trace and patching beside the plain way, and compare their numbers.

    python -m scripts.bench.forcing gsm8k-test.jsonl

The plain way runs one whole row for each number, with hooks. wtv's times are those of its public
functions on a loaded model, so they include tokenizing and the start-up checks. The cue is given
as checked, and the problems are those whose reference has one spelling.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import wtv
from scripts.support import one_row
from wtv.cli.common import emit
from wtv.engine.text.cue import Cue
from wtv.engine.text.prompts import shared_length
from wtv.engine.tuning.products import fast_products
from wtv.jobs.forcing.cues import CheckedCue
from wtv.jobs.forcing.spellings import reference_spellings
from wtv.problems.read import read_problems

CUE = "\n\nThe final answer is \\boxed{{answer}}"
LEAD = CUE.partition("{answer}")[0]


def timed(run):
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def record(task, seconds, plain_seconds, got, want):
    error = np.abs(np.array(got) - np.array(want)).max()
    times = {"wtv_seconds": seconds, "plain_seconds": plain_seconds}
    return {"task": task, **times, "times_as_fast": plain_seconds / seconds, "error": error}


class Bench:
    def __init__(self, model, problems, plain_share):
        self.model, self.module, self.problems = model, model.module, problems
        self.options = {"model": model, "prompt": "raw", "cue": CheckedCue(Cue.from_option(CUE))}
        # The plain way does the same work for every item, so a few are timed for all.
        self.plain_share = plain_share

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def forced(self, start, answer):
        """The ids of a forced answer behind `start`, and how many of them are scored."""
        statement = self.encode(LEAD + answer + "}")
        return start + statement, len(statement) - shared_length(statement, self.encode(LEAD))

    def plain(self, items, run):
        """The seconds for all items, and the results for the first ones."""
        first = items[: max(1, round(len(items) * self.plain_share))]
        with fast_products(self.model):  # the plain way gets wtv's matrix library too
            seconds, results = timed(lambda: [value for item in first for value in run(item)])
        return seconds * len(items) / len(first), results

    def lens(self, count):
        rows = self.problems.take(range(count))
        seconds, found = timed(lambda: wtv.lens(rows, **self.options))

        def run(row):
            ids, scored = self.forced(self.model.tokenizer.encode(row[0]), row[1])
            return one_row.lens_by_norm(self.module, ids, scored)

        plain_seconds, want = self.plain(
            list(zip(rows.texts, rows.cells("answer"), strict=True)), run
        )
        got = found.table.logp[: len(want)]
        return record(f"lens, {count} problems", seconds, plain_seconds, got, want)

    def answers(self, count, length):
        """Responses of `length` tokens, made of solutions. Each has three answers to score."""
        text = [
            token for own in self.problems.cells("solution") for token in self.encode(own + "\n\n")
        ]
        rows = []
        for row in range(count):
            ids = text[row * length :][:length] + self.encode("\n\nSo \\boxed{7}")
            rows.append(
                {
                    "problem": self.problems.texts[row],
                    "answer": self.problems.cells("answer")[row],
                    "original_question": "Another wording.",
                    "original_answer": "123",
                    "model_generation": self.model.tokenizer.decode(ids),
                    "model_token_ids": ids,
                }
            )
        return rows

    def trace(self, count, length, folder):
        rows = self.answers(count, length)
        starts = [self.model.tokenizer.encode(row["problem"]) for row in rows]
        seconds, found = timed(lambda: wtv.trace(rows, out=folder / "t.jsonl", **self.options))
        with fast_products(self.model):
            wholes = [
                start + row["model_token_ids"] for start, row in zip(starts, rows, strict=True)
            ]
            one_pass, _ = timed(lambda: [one_row.run(self.module, ids, last=1) for ids in wholes])

        def run(at):
            ids = rows[at]["model_token_ids"]
            for count in found.table.kept_tokens[11 * at :][:11]:
                start = starts[at] + ids[:count]
                yield one_row.answer_score(self.module, *self.forced(start, rows[at]["answer"]))[0]

        plain_seconds, want = self.plain(range(count), run)
        got = found.table.logp_reference[: len(want)]
        task = f"trace, {count} responses of {length:,} tokens"
        return record(task, seconds, plain_seconds, got, want) | {"passes": seconds / one_pass}

    def patch(self, count):
        made = wtv.perturb(self.problems.take(range(20 * count)), kinds=["numbers"]).table
        lengths = made[["problem", "original_question"]].map(lambda text: len(self.encode(text)))
        twins = made[made.answer.ne(made.original_answer) & (lengths.nunique(axis=1) == 1)][:count]
        seconds, found = timed(lambda: wtv.patch(twins, layers="all", **self.options))
        # Rounding moves a margin by a fixed amount, and so a share by that over the gap.
        widest = found.table.loc[found.table.gap.abs().idxmax()]
        checked = found.table[found.table.id == widest.id].query("layer != 'final'")
        checked = checked.sample(frac=self.plain_share, random_state=0)
        twin = twins.set_index("id").loc[widest.id]
        with fast_products(self.model):
            plain_seconds, want = timed(lambda: self.plain_patches(twin, checked))
        # The plain way's time goes with the tokens that it runs.
        runs = found.table.groupby("id")[["restored", "control"]].count().sum(axis=1)
        sizes = twins.set_index("id").problem.map(lambda text: len(self.encode(text + LEAD)))
        plain_seconds *= (runs * sizes).sum() / ((len(checked) + 3) * sizes[widest.id])
        task = f"patch, {count} variants"
        return record(task, seconds, plain_seconds, checked.restored, want) | {"gap": widest.gap}

    def plain_patches(self, twin, rows):
        encode = self.model.tokenizer.encode
        answers = [self.forced([], text)[0] for text in (twin.original_answer, twin.answer)]
        fork = shared_length(*answers)
        texts = (twin.problem, twin.original_question)
        variant, original = (np.array(encode(text) + answers[0][:fork]) for text in texts)
        places = {
            "changed": np.flatnonzero(variant != original),
            "rest": np.flatnonzero((variant == original)[:-fork]),
            "last": [len(variant) - 1],
        }
        patches = [(row.layer, places[row.where]) for row in rows.itertuples()]
        rivals = [ids[fork] for ids in answers]
        return one_row.restored(self.module, variant, original, rivals, patches)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", help="GSM8K, whose solutions allow new numbers")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lens", type=int, default=32, help="problems")
    parser.add_argument("--trace", type=int, default=4, help="responses")
    parser.add_argument("--length", type=int, default=1000, help="tokens of a response")
    parser.add_argument("--patch", type=int, default=4, help="variants")
    parser.add_argument("--plain-share", type=float, default=0.25, help="that the plain way runs")
    args = parser.parse_args()
    problems = read_problems(args.problems)
    rows = [row for row, own in enumerate(reference_spellings(problems)) if len(own) == 1]
    bench = Bench(wtv.load_model(args.model), problems.take(rows), args.plain_share)
    wtv.lens(bench.problems.take([0]), **bench.options)  # warm-up
    with tempfile.TemporaryDirectory() as folder:
        records = [bench.lens(args.lens)] if args.lens else []
        records += [bench.trace(args.trace, args.length, Path(folder))] if args.trace else []
        records += [bench.patch(args.patch)] if args.patch else []
    emit(records, as_json=False)


if __name__ == "__main__":
    main()
