"""The training half of the exposure benchmark: who is shown what, and the models that result.

Each assignment has its own problems and its own model. A third of its problems are shown as they
are, a third only as a paraphrase, and a third not at all. A stage whose model is saved is not
trained again.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import transformers

from scripts.experiments.planting import save, train

# The first assignment chooses the layers of the states, and the second is reported. Its model is
# measured straight after the exposures, and again after further training on other problems.
ASSIGNMENTS = {"choice": ("planted",), "report": ("planted", "washed")}
GROUPS = ("unseen", "verbatim", "paraphrased")
EXPOSURES = 6
FURTHER_PROBLEMS = 640
BATCH = 8
TOKENS_AT_ONCE = 320
LESSON = "{problem}\nThe final answer is \\boxed{{{answer}}}"


def assign(paraphrases: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each assignment's `problem`, `paraphrase`, `answer` and `group`. No problem is in both."""
    table = pd.DataFrame(
        {
            "id": np.arange(len(paraphrases)),
            "problem": paraphrases.original_problem,
            "solution": paraphrases.original_solution + "\n#### " + paraphrases.original_answer,
            "answer": paraphrases.original_answer,
            "paraphrase": paraphrases.paraphrased_problem,
        }
    ).sample(frac=1, random_state=0)
    size = len(table) // (len(ASSIGNMENTS) * len(GROUPS)) * len(GROUPS)
    assigned = {}
    for number, name in enumerate(ASSIGNMENTS):
        own = table[number * size : (number + 1) * size]
        own = own.assign(group=np.resize(GROUPS, size))
        assigned[name] = own.sort_values("id").reset_index(drop=True)
    return assigned


def planted_lessons(problems: pd.DataFrame) -> list[str]:
    shown = problems[problems.group != "unseen"]
    texts = shown.problem.where(shown.group == "verbatim", shown.paraphrase)
    return lessons(texts, shown.answer)


def lessons(texts, answers) -> list[str]:
    pairs = zip(texts, answers, strict=True)
    return [LESSON.format(problem=text, answer=answer) for text, answer in pairs]


def train_stage(start: Path | str, texts: list[str], epochs: int, rate: float, out: Path) -> None:
    """Fine-tune all but the embeddings of the model `start` on `texts`, and save it as `out`."""
    if out.exists():
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    model = transformers.AutoModelForCausalLM.from_pretrained(start, dtype="float32")
    model.get_input_embeddings().requires_grad_(False)
    rows = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids]
    rng = np.random.default_rng(0)
    batches = [batch for _ in range(epochs) for batch in _epoch(rows, rng)]
    print(f"Training {out}", flush=True)
    train(model, batches, rate, tokens_at_once=TOKENS_AT_ONCE)
    draft = out.with_name(out.name + ".draft")
    save(model, tokenizer, draft)
    draft.rename(out)


def _epoch(rows: list[list[int]], rng: np.random.Generator) -> list[list[tuple[list[int], int]]]:
    """Batches in random order, of rows of about one length, so that little is padding."""
    jittered = np.array([len(row) for row in rows]) * rng.uniform(0.9, 1.1, len(rows))
    batches = np.array_split(np.argsort(jittered), -(-len(rows) // BATCH))
    return [[(rows[row], 1) for row in batches[n]] for n in rng.permutation(len(batches))]
