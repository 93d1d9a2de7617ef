"""The column names that give a role without `--column`, best first."""

import re
from collections.abc import Sequence

from wtv.io.raw import squeezed

ROLE_NAMES = {
    "problem": (
        "problem question problem_statement problem_text question_text prompt messages "
        "conversations query instruction input text problems questions question_stem stem"
    ),
    "passage": "passage",
    "options": "options choices answer_choices answer_options",
    "answer": (
        "answer final_answer short_answer ground_truth gt gold_answer gold correct_answer "
        "expected_answer reference_answer target final_answers answers"
    ),
    "solution": "solution rationale reference_solution gt_cot solutions",
    "domain": "domain subject category topic type",
    "difficulty": "difficulty level",
    "id": "problem_key id unique_id problem_id question_id uid idx doc_id",
    "response": (
        "model_generation response generation completion model_output model_response "
        "filtered_resps code output"
    ),
    "system": "system system_prompt",
    "original": "original_question original_problem seed_question",
    "original_answer": "original_answer seed_answer",
    "original_solution": "original_solution seed_solution",
}
ROLES = {role: names.split() for role, names in ROLE_NAMES.items()}
_ROLE_OF = {squeezed(name): role for role, names in ROLES.items() for name in names}

# These stay as typed even where every cell looks like a number.
TEXT_ROLES = frozenset(ROLES) - {"domain", "difficulty", "id"}


def key(name: object) -> str:
    """A name without its case, spacing and punctuation: `Short Answer` is `short_answer`."""
    return re.sub(r"[\W_]+", "_", str(name).casefold()).strip("_")


def same(one: object, other: object) -> bool:
    """Whether two names differ only in style, as `FinalAnswer` and `final answer` do."""
    return squeezed(one) == squeezed(other)


def role_of(name: object) -> str | None:
    return _ROLE_OF.get(squeezed(name))


def as_names(names: str | Sequence[str]) -> list[str]:
    """The distinct names in a list, or in a text with commas, in lower case."""
    items = (names if isinstance(names, str) else ",".join(names)).split(",")
    return list(dict.fromkeys(item.strip().lower() for item in items if item.strip()))
