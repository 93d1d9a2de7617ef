"""A run's prompts as ids, and its default sampling: the same for a local model and at a server."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from wtv.answers import columns
from wtv.answers.answer import Record
from wtv.engine.text.prompts import TODAY
from wtv.grading.final import run_on_start
from wtv.jobs import asking
from wtv.jobs.solve.run import Posed, Run
from wtv.options import Sampling

if TYPE_CHECKING:
    from wtv.engine.model.checkpoint import Checkpoint

TOKENS = 2048
TEMPERATURE = 0.7  # for several samples; one sample is greedy


class Prompting:
    """`run` has the defaults that this model gets. `tokens` is by the problem's position.

    A template may print the date, so a resumed run gives its `first_day`.
    """

    def __init__(
        self, run: Run, problems: Posed, checkpoint: "Checkpoint", first_day: str | None
    ) -> None:
        from wtv.engine.text.encoding import encode  # transformers, which few endpoints need

        tokenizer = checkpoint.tokenizer
        style = replace(run.style, day=first_day or run.style.day)
        self.day = style.day if TODAY.search(str(tokenizer.chat_template)) else None
        texts, systems = zip(*problems.values(), strict=True)
        style = asking.with_reasoning_effort(style, tokenizer, run.sampling)
        prompts = style.render(tokenizer, texts, systems)
        self._encoded = encode(tokenizer, prompts)
        self._problems, self._prompts = problems, dict(zip(problems, prompts, strict=True))
        self.tokens = {position: self._encoded[row] for row, position in enumerate(problems)}

        thinks = any(prompt.markers for prompt in prompts)
        if thinks:
            defaults = asking.thinking_defaults(checkpoint)
        else:
            defaults = Sampling(TOKENS, TEMPERATURE if run.samples > 1 else 0.0)
        self.run = replace(run, sampling=asking.with_defaults(run.sampling, defaults))
        self.in_words = asking.in_words(self.run.sampling, thinks)
        self.may_run_on = not prompts[0].chat or not _ends_its_turn(checkpoint)

    def require_room(self, most: int | None, way_out: str) -> None:
        from wtv.engine.text.encoding import check_context

        check_context(self._encoded, most, way_out)

    def columns(self) -> dict[int, Record]:
        return {
            position: {columns.PROMPT: prompt.text}
            | ({columns.MESSAGES: prompt.messages} if prompt.chat else {})
            for position, prompt in self._prompts.items()
        }

    def own_end(self, problem: int, text: str) -> int | None:
        """Where a base model goes on to a problem of its own, if it does."""
        if not self.may_run_on:
            return None
        return run_on_start(text, self._problems[problem].text, self._prompts[problem].text)


def _ends_its_turn(checkpoint: "Checkpoint") -> bool:
    """Some base models, such as Qwen's, ship a chat template whose end of turn they never learnt.

    Their end tokens are then none of the template's.
    """
    tokenizer = checkpoint.tokenizer
    template = str(tokenizer.chat_template or "")
    ids = np.ravel(checkpoint.generation_settings.get("eos_token_id") or []).tolist()
    ends = ["eos_token", tokenizer.eos_token, *tokenizer.convert_ids_to_tokens(ids)]
    return any(end and end in template for end in ends)
