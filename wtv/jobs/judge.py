"""Get a judge's reports, from an endpoint or a local model. None is asked for twice."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from wtv.answers.read import Row, is_cut_off
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.errors import WtvError
from wtv.grading.judge import FIRST_HEADING, LAST_LINE, judge_messages, shown_text
from wtv.io.journal import Journal
from wtv.io.lock import Lock
from wtv.options import Sampling
from wtv.progress import progress
from wtv.remote import chat
from wtv.remote.endpoint import Endpoint, Failed

log = logging.getLogger(__name__)

LOCAL_TOKENS = 1024

Case = tuple[str, str, str]  # problem, reference, generation
Keep = Callable[[str, Row], None]


@dataclass(frozen=True)
class Judge:
    name: str
    sampling: Sampling
    endpoint: Endpoint | None
    loading: Mapping[str, Any]  # the keywords of `load_model`
    batch_size: int | None

    def reports(self, cases: Sequence[Case], store: Path) -> list[Row]:
        """For each case, its report as `model_generation`, or an `error`."""
        limit = self.sampling.max_new_tokens
        settings = asdict(replace(self.sampling, max_new_tokens=None))
        identity = [self.name, self.loading["revision"], settings]
        keys = [chat.digest([identity, case]) for case in cases]
        with Lock(store):
            journal = Journal(store)
            # Another token limit changes only the reports that ran into theirs.
            replies = {
                row.get("request"): row
                for row in journal.rows
                if not is_cut_off(row) or row.get("limit") == limit
            }

            def keep(key: str, reply: Row) -> None:
                replies[key] = reply
                if reply["model_generation"] is not None:
                    journal.append({"request": key, "judge": self.name, "limit": limit, **reply})

            new = {key: case for key, case in zip(keys, cases, strict=True) if key not in replies}
            if known := len(set(keys)) - len(new):
                log.info(f"{known:,} reports are in {store} already.")
            if new and self.endpoint:
                self._ask_endpoint(self.endpoint, new, keep)
            elif new:
                self._ask_model(new, keep)
        return [replies[key] for key in keys]

    def _ask_endpoint(self, endpoint: Endpoint, cases: dict[str, Case], keep: Keep) -> None:
        def ask(key: str) -> None:
            body = chat.request_body(
                self.sampling, self.name, judge_messages(*cases[key]), 0, endpoint.is_openai
            )
            try:
                keep(key, endpoint.post(chat.route(body), body, chat.read_reply))
            except Failed as error:
                keep(key, chat.failure(str(error)))

        endpoint.run(cases, ask, "reports")

    def _ask_model(self, cases: dict[str, Case], keep: Keep) -> None:
        from wtv.engine.generate import end_tokens, generate
        from wtv.engine.model.checkpoint import open_checkpoint
        from wtv.engine.model.loading import load_model
        from wtv.engine.text.encoding import encode

        source = {name: self.loading[name] for name in ("revision", "trust_remote_code")}
        checkpoint = open_checkpoint(self.name, **source)
        tokenizer = checkpoint.tokenizer
        prompts, opening = self._prompts(tokenizer, list(cases.values()))
        tokens = encode(tokenizer, prompts)
        model = load_model(checkpoint, head=True, **self.loading)
        fitting = {}
        for row, key in enumerate(cases):
            if model.context and len(tokens[row]) >= model.context:
                keep(key, chat.failure(f"{len(tokens[row]):,} tokens exceed the judge's context"))
            else:
                fitting[key] = tokens[row]
        turn_end = tokenizer.get_added_vocab().get("<|eot_id|>")
        generations = generate(
            model,
            list(fitting.values()),
            Sampling(
                self.sampling.max_new_tokens or LOCAL_TOKENS,
                self.sampling.temperature,
                stop=[LAST_LINE],
            ),
            end_ids=end_tokens(model) | ({turn_end} - {None}),
            batch_size=self.batch_size,
        )
        keys = list(fitting)
        with progress(len(keys), "reports") as advance:
            for made in generations:
                reply = {"model_generation": opening + made.text.strip()}
                keep(keys[made.index], reply | {"finish_reason": made.finish_reason})
                advance(1)

    def _prompts(self, tokenizer: Any, cases: list[Case]) -> tuple[list[Prompt], str]:
        """The prompts, and the start of the report that they already hold."""
        if hasattr(tokenizer, "get_context"):  # Omni-Judge, which was trained on its own prompt
            texts = [tokenizer.get_context(p, r, shown_text(g)) for p, r, g in cases]
            return [Prompt(text, (0, len(text)), False) for text in texts], FIRST_HEADING + "\n"
        if "omni-judge" in self.name.lower():
            raise WtvError(
                f"{self.name} builds its prompt with code of its own. Read it, and if you trust "
                "it, add --trust-remote-code."
            )
        if not tokenizer.chat_template:
            raise WtvError(f"{self.name} has no chat template. A judge must be a chat model.")
        texts = [PromptStyle().render_messages(tokenizer, judge_messages(*case)) for case in cases]
        return [Prompt(text, (0, len(text)), True) for text in texts], ""
