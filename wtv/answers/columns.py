"""The names of the columns of an answers file, and of a graded one."""

# The problem, under Omni-MATH's field names.
PROBLEM = "problem"
REFERENCE = "answer"
OPTIONS = "options"
PROBLEM_FIELDS = (PROBLEM, OPTIONS, REFERENCE, "solution", "domain", "difficulty")

# What `wtv solve` adds.
PROBLEM_INDEX = "problem_index"
SAMPLE = "sample"
PLANNED_PROBLEMS = "planned_problems"
PLANNED_SAMPLES = "planned_samples"
MODEL = "model"
SETTINGS = "settings"
STEERING_SOURCE = "steering_source"
PROMPT = "model_prompt"
MESSAGES = "model_messages"
GENERATION = "model_generation"
PROMPT_TOKEN_IDS = "model_prompt_token_ids"  # what a server ran
TOKEN_IDS = "model_token_ids"
REASONING = "model_reasoning"
FINISH_REASON = "finish_reason"
TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "reasoning_tokens")
SERVED_MODEL = "served_model"
ERROR = "error"
# These describe a request, and say nothing about its problem or its answer.
BOOKKEEPING = (
    PROBLEM_INDEX,
    SAMPLE,
    PLANNED_PROBLEMS,
    PLANNED_SAMPLES,
    SETTINGS,
    STEERING_SOURCE,
    PROMPT,
    MESSAGES,
    PROMPT_TOKEN_IDS,
    TOKEN_IDS,
)
SOLVE_COLUMNS = (
    *BOOKKEEPING,
    MODEL,
    GENERATION,
    REASONING,
    FINISH_REASON,
    *TOKEN_COUNTS,
    SERVED_MODEL,
    ERROR,
)

# What `wtv grade` adds.
CORRECT = "correct"
GRADED_BY = "graded_by"
GRADE_REASON = "grade_reason"
FINAL_ANSWER = "model_answer"
VOTE = "vote"
RULES_CORRECT = "rules_correct"
JUDGE = "judge"
JUDGE_RUN = "judge_run"
JUDGE_CORRECT = "judge_correct"
JUDGE_ERROR = "judge_error"
GRADE_COLUMNS = (
    CORRECT,
    GRADED_BY,
    GRADE_REASON,
    FINAL_ANSWER,
    VOTE,
    RULES_CORRECT,
    JUDGE,
    JUDGE_RUN,
    JUDGE_CORRECT,
    JUDGE_ERROR,
)
REPORT = "omni_judge"  # a judge's report, under the name that Omni-MATH gives it
JUDGE_FINISH_REASON = "judge_finish_reason"

# Another tool's prompt, where it opens the reasoning. Its special tokens may be lost.
LOGGED_PROMPT = "logged_prompt"

ADDED = (*SOLVE_COLUMNS, *GRADE_COLUMNS, REPORT, LOGGED_PROMPT)
