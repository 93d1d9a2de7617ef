"""The one table of other tools' layouts: how to know each, and where it keeps wtv's fields."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.answers.records import Columns
from wtv.answers.stored import are_verdicts
from wtv.engine.text.reasoning import left_open
from wtv.problems.derive import first_value, is_chat, unpacked, unwrapped
from wtv.problems.names import role_of

SCORE = "harness_score"  # the tool's own mark for one response. It is a verdict if it is 0 or 1.
METRIC = "harness_metric"  # the name of that mark
_VERL_TURN = re.compile(r"(?s)(?:.*(?:^|\n))?user\n+(.*?)\n?(?:assistant|model)\n.{0,40}")
_INSPECT_GRADES = {"C": True, "I": False, "N": False, "P": None}  # N: no answer; P: partly right


def _always(_: Columns) -> bool:
    return True


@dataclass(frozen=True)
class Layout:
    """`responses` gives wtv's fields for each response in one row of the tool's file."""

    name: str
    marks: tuple[str, ...]  # columns that such a file has
    responses: Callable[[Record], Iterator[Record]]
    confirm: Callable[[Columns], bool] = _always  # where the names alone prove too little


def _dig(value: Any, *path: str | int) -> Any:
    """What lies at a path of keys and positions, or None."""
    for step in path:
        try:
            value = unpacked(value)[step]
        except (KeyError, IndexError, TypeError):
            return None
    return value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _said(message: Any, kind: str = "text") -> str | None:
    """A message's text, or its reasoning. Its content is a text or a list of typed parts."""
    content = _dig(message, "content")
    if content is None:
        content = _dig(message, "prompt")
    if isinstance(content, list):
        readable = [part for part in content if not _dig(part, "redacted")]
        return "".join(_dig(part, kind) or "" for part in readable)
    return content if kind == "text" else None


def _last_turn(messages: Any, *speakers: str) -> Any:
    turns = [m for m in unpacked(messages) if str(_dig(m, "role")).lower() in speakers]
    return turns[-1] if turns else None


def _asked(prompt: Any) -> Record:
    """The problem in a prompt. Earlier turns of a conversation are worked examples."""
    if not is_chat(prompt):
        return {columns.PROBLEM: prompt}
    return {
        columns.PROBLEM: _said(_last_turn(prompt, "user", "human")),
        "system": _said(_last_turn(prompt, "system", "developer")),
    }


def reply_fields(reply: Any) -> Record:
    """The generation and the reasoning in a text, in a message or in a list of messages."""
    message = _last_turn(reply, "assistant", "bot") if is_chat(reply) else reply
    if not isinstance(message, Mapping):
        return {columns.GENERATION: message if message != [] else None}
    reasoning = message.get("reasoning_content") or _said(message, "reasoning")
    text = _said(message)
    return {
        columns.GENERATION: "" if text is None and reasoning else text,
        columns.REASONING: reasoning or None,
    }


def _opened(prompt: Any) -> Record:
    """A prompt that opens the reasoning tells that the response starts inside it."""
    return {columns.LOGGED_PROMPT: prompt} if left_open(prompt) else {}


def _sampled(replies: Any, fields: Record, metric: str | None, score: Any) -> Iterator[Record]:
    """A tool's one score for several replies belongs to its pick or its vote, not to each."""
    replies = _as_list(replies) or [None]
    if len(replies) == 1:
        yield fields | reply_fields(replies[0]) | {METRIC: metric, SCORE: score}
        return
    for number, reply in enumerate(replies):
        yield fields | reply_fields(reply) | {columns.SAMPLE: number, METRIC: metric}


def _first_metric(scores: Any) -> tuple[str | None, Any]:
    named = scores.items() if isinstance(scores, Mapping) else ()
    return next(((name, score) for name, score in named if score is not None), (None, None))


def _lm_eval(row: Record) -> Iterator[Record]:
    names = [n for n in ("exact_match", *(row.get("metrics") or ()), "acc") if n in row]
    metric, score = (names[0], row[names[0]]) if names else (None, None)
    if metric and row.get("filter"):
        metric = f"{metric} under the filter {row['filter']}"
    replies = _dig(row["resps"], 0)
    if isinstance(_dig(replies, 0), list):  # a log-likelihood for each option
        yield {METRIC: metric, SCORE: score}
    else:
        prompt = _dig(row.get("arguments"), "gen_args_0", "arg_0")
        yield from _sampled(replies, _opened(prompt), metric, score)


def _lighteval(row: Record) -> Iterator[Record]:
    doc = dict(unpacked(row["doc"]))
    choices = doc.pop("choices", None) or []
    golds = [_dig(choices, at) for at in _as_list(doc.get("gold_index"))]
    fields = {
        "doc": doc | {"targets": choices},  # they are often letters or golds, and no options
        columns.PROBLEM: doc.get("original_query") or doc.get("query"),
        columns.REFERENCE: unwrapped([g.strip() if isinstance(g, str) else g for g in golds]),
    }
    metric, score = _first_metric(unpacked(row["metric"]))
    response = unpacked(row["model_response"])
    if _dig(response, "logprobs") and not _dig(response, "text"):
        yield fields | {METRIC: metric, SCORE: score}
        return
    fields |= _opened(_dig(response, "input"))
    for number, own in enumerate(_sampled(_dig(response, "text"), fields, metric, score)):
        yield own | {columns.REASONING: _dig(response, "reasonings", number)}


def _opencompass(row: Record) -> Iterator[Record]:
    prediction = row["prediction"]
    if isinstance(prediction, Mapping):
        prediction = prediction.get("prediction")
    yield from _sampled(prediction, _asked(row["origin_prompt"]), None, None)


def _inspect(row: Record) -> Iterator[Record]:
    output = row["output"]
    scorer, score = _first_metric(row.get("scores"))
    grade = _dig(score, "value")
    reply = _dig(output, "choices", 0, "message") or _dig(output, "completion") or None
    yield {
        **_asked(row["input"]),
        **reply_fields(reply),
        columns.SAMPLE: row["epoch"] - 1,
        columns.MODEL: _dig(output, "model") or None,
        columns.FINISH_REASON: _dig(output, "choices", 0, "stop_reason"),
        "completion_tokens": _dig(output, "usage", "output_tokens"),
        "reasoning_tokens": _dig(output, "usage", "reasoning_tokens"),
        METRIC: scorer,
        SCORE: _INSPECT_GRADES.get(grade, grade) if isinstance(grade, str) else grade,
    }


def _verifiers(row: Record) -> Iterator[Record]:
    yield {
        **_asked(row["prompt"]),
        **reply_fields(row["completion"]),
        "id": row.get("example_id", row.get("id")),
        columns.FINISH_REASON: "length" if row.get("is_truncated") else None,
        METRIC: "reward",
        SCORE: row["reward"],
    }


def _verifiers_traces(row: Record) -> Iterator[Record]:
    task = _dig(row["task"], "data") or {}
    trace = _dig(row["traces"], 0)
    messages = [_dig(node, "message") for node in _dig(trace, "nodes") or []]
    metric, reward = _first_metric(_dig(trace, "rewards"))
    yield {
        **_asked(task.get("prompt")),
        **reply_fields(messages),
        "id": task.get("id", task.get("idx")),
        columns.REFERENCE: task.get("answer"),
        columns.MODEL: _dig(trace, "calls", -1, "model"),
        columns.FINISH_REASON: _dig(trace, "calls", -1, "finish_reason"),
        METRIC: metric,
        SCORE: _dig(reward, "score"),
    }


def _open_r1(row: Record) -> Iterator[Record]:
    metric = "correctness_math_verify"
    for number, generation in enumerate(row["generations"] or [None]):
        yield {
            **reply_fields(generation),
            columns.SAMPLE: number,
            columns.FINISH_REASON: _dig(row.get("finish_reasons"), number),
            "completion_tokens": _dig(row.get("api_metadata"), number, "completion_tokens"),
            METRIC: metric if metric in row else None,
            SCORE: _dig(row.get(metric), number),
        }


def _holds_lists(name: str) -> Callable[[Columns], bool]:
    return lambda table: all(isinstance(cell, list | None) for cell in table[name])


def _verl_rollouts(row: Record) -> Iterator[Record]:
    """The prompt is the rendered chat without its special tokens."""
    turn = _VERL_TURN.fullmatch(str(row["input"]))
    metric = "acc" if "acc" in row else "score"
    score = row.get(metric)
    yield {
        **_opened(row["input"]),
        columns.PROBLEM: turn[1] if turn else row["input"],
        columns.REFERENCE: row["gts"],
        columns.GENERATION: row["output"],
        columns.MODEL: f"step {row['step']}" if row.get("step") is not None else None,
        METRIC: metric,
        SCORE: 0 if score == -1 else score,  # DAPO's reward for a wrong answer
    }


def _verl_generations(row: Record) -> Iterator[Record]:
    yield from _sampled(row["responses"], {}, None, None)


def _skythought(row: Record) -> Iterator[Record]:
    """`responses` maps each temperature to one reply or to several."""
    for temperature, replies in (row["responses"] or {None: None}).items():
        for number, reply in enumerate(_as_list(replies)):
            yield {
                **reply_fields(reply),
                "temperature": temperature,
                columns.SAMPLE: number,
                METRIC: "correctness",
                SCORE: _dig(reply, "correctness"),
            }


def _has_replies_by_temperature(table: Columns) -> bool:
    cell = first_value(table["responses"])
    replies = _as_list(next(iter(cell.values()), None)) if isinstance(cell, Mapping) else []
    return _dig(replies, 0, "content") is not None


def _matharena(row: Record) -> Iterator[Record]:
    yield {
        "id": row.get("problem_idx", row.get("id")),
        columns.REFERENCE: row["gold_answer"],
        columns.GENERATION: row["answer"],
        columns.MODEL: row.get("model_name", row.get(columns.MODEL)),
        columns.SAMPLE: row.get("idx_answer"),
        "completion_tokens": row.get("output_tokens"),
        METRIC: columns.CORRECT if columns.CORRECT in row else None,
        SCORE: row.get(columns.CORRECT),
    }


def _is_a_run(table: Columns) -> bool:
    """A file of problems may have a worked `answer` beside its `gold_answer` too."""
    signs = {"model_name", "parsed_answer", "idx_answer", columns.MODEL, columns.CORRECT}
    return bool(signs & table.keys()) and "response" not in map(role_of, table)


def _solution_and_prediction(row: Record) -> Iterator[Record]:
    """The reference is under `correct`, as a text and perhaps again as a number."""
    reference = _as_list(row[columns.CORRECT])[0]
    yield {columns.REFERENCE: reference, columns.GENERATION: row["solution"], "solution": None}


def _correct_is_the_reference(table: Columns) -> bool:
    has_other_reference = bool({"answer", "response"} & set(map(role_of, table)))
    return not has_other_reference and not are_verdicts(table[columns.CORRECT])


def _gsm8k_solutions(row: Record) -> Iterator[Record]:
    for model, cell in row.items():
        if isinstance(cell, Mapping) and {"solution", "is_correct"} <= cell.keys():
            yield {
                columns.MODEL: model,
                columns.GENERATION: cell["solution"],
                "solution": row["ground_truth"],
                METRIC: "is_correct",
                SCORE: cell["is_correct"],
            }


def _has_model_columns(table: Columns) -> bool:
    return any(_gsm8k_solutions({name: cells[0] for name, cells in table.items()}))


LAYOUTS = (
    Layout("lm-evaluation-harness", ("resps",), _lm_eval, _holds_lists("resps")),
    Layout("lighteval", ("doc", "model_response", "metric"), _lighteval),
    Layout("OpenCompass", ("origin_prompt", "prediction"), _opencompass),
    Layout("Inspect", ("epoch", "input", "target", "output"), _inspect),
    Layout("verifiers", ("prompt", "completion", "reward"), _verifiers),
    Layout("verifiers", ("task", "traces"), _verifiers_traces),
    Layout("OpenR1", ("generations",), _open_r1, _holds_lists("generations")),
    Layout("verl", ("input", "output", "gts"), _verl_rollouts),
    Layout("verl", ("responses", "reward_model"), _verl_generations),
    Layout("SkyThought", ("responses",), _skythought, _has_replies_by_temperature),
    Layout("MathArena", ("answer", "gold_answer"), _matharena, _is_a_run),
    Layout(
        "solution and pred",
        ("solution", "pred", "correct"),
        _solution_and_prediction,
        _correct_is_the_reference,
    ),
    Layout("GSM8K's model solutions", ("ground_truth",), _gsm8k_solutions, _has_model_columns),
)
