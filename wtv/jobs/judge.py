"""A judge's reports, from an endpoint or a local model. None is asked for twice."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.engine.model.source import ModelSource, open_model
from wtv.engine.text import reasoning
from wtv.engine.text.prompts import Prompt, PromptStyle
from wtv.errors import WtvError
from wtv.grading.judge import FIRST_HEADING, LAST_LINE, TASK, Case, judge_messages
from wtv.io.identity import Identity, digest
from wtv.jobs import asking
from wtv.jobs.handle.base import ModelHandle, Query
from wtv.jobs.resumable import ResumableMap
from wtv.messages import log
from wtv.options import ModelOptions, Sampling

REPORT_TOKENS = 1024
END_OF_TURN = "<|eot_id|>"  # Omni-Judge ends on it, and its configuration does not say so
_OMNI_JUDGE = re.compile(r"omni[-_ ]?judge", re.I)


class Judge:
    """Make it before the rules' work: it refuses a model or an option that cannot judge."""

    def __init__(
        self,
        model: ModelHandle,
        options: ModelOptions,
        sampling: Sampling,
        template_args: Mapping[str, Any] | None = None,
    ) -> None:
        self.model, self.name = model, model.name
        self._sampling = sampling
        self._style = PromptStyle.from_options(template_args=template_args)
        self._omni_source = _omni_source(model, options)
        if self._omni_source:
            ending = replace(sampling, stop=[END_OF_TURN, LAST_LINE])
            self._sampling = asking.with_defaults(ending, Sampling(REPORT_TOKENS, 0.0))
            self._style = replace(self._style, mode="raw")
        elif not model.is_chat:
            raise WtvError(f"{self.name} has no chat template. A judge must be a chat model.")
        if model.source:
            if sampling.extra_body:
                raise WtvError("--extra-body needs --base-url.")
            self._style = asking.with_reasoning_effort(self._style, model.tokenizer, sampling)
            self._style.check_template_args(model.tokenizer)

    @cached_property
    def identity(self) -> Identity:
        """The model and its settings, but for the token limit, which `_is_final` minds."""
        sampling = replace(self._sampling, max_new_tokens=None)
        settings = asking.recorded_settings(sampling, self._style.template_args)
        wording = self._omni_prompt(Case("", "", "")) if self._omni_source else TASK
        return replace(self.model.identity, prompt=digest(wording)).with_settings(**settings)

    @property
    def run(self) -> str:
        """A short name for the identity."""
        return self.identity.key()[:16]

    def reports(self, cases: Sequence[Case], stored: ResumableMap) -> list[Record]:
        """Each case's report as `model_generation`, or an `error`."""
        by_texts = {case[:3]: case for case in cases}
        work = partial(self._ask, by_texts)
        reports = stored.map(work, by_texts, self.identity, "reports", self._is_final)
        return [reports[case[:3]] for case in cases]

    def _is_final(self, report: Record) -> bool:
        has_this_limit = report["limit"] == self._sampling.max_new_tokens
        is_whole = has_this_limit or not Answer(report).is_cut_off
        return report[columns.GENERATION] is not None and is_whole

    def _ask(self, cases: dict[tuple, Case], keys: list[tuple]) -> Iterator[tuple[tuple, Record]]:
        prompts, sampling, opening = self._prompts([cases[key] for key in keys])
        queries = {key: Query(prompt, seed=0) for key, prompt in zip(keys, prompts, strict=True)}
        for key, reply in self.model.generate(queries, sampling, self._style.template_args):
            text, served = reply[columns.GENERATION], str(reply.get(columns.SERVED_MODEL))
            if not self._omni_source and _OMNI_JUDGE.search(served):
                raise WtvError(
                    f"The server's {self.name} is {served}, which needs a prompt of its own. Give "
                    "--judge KbsdJames/Omni-Judge --trust-remote-code, and serve it as that."
                )
            report = {name: reply.get(name) for name in (columns.FINISH_REASON, columns.ERROR)}
            report[columns.GENERATION] = None if text is None else opening + text.strip()
            yield key, report | {"limit": self._sampling.max_new_tokens}

    def _prompts(self, cases: list[Case]) -> tuple[list[Any], Sampling, str]:
        """The prompts, their sampling, and the start of the report that each holds already."""
        sampling, opening = self._sampling, f"{FIRST_HEADING}\n" if self._omni_source else ""
        if self.model.cannot_score:
            make = self._omni_prompt if self._omni_source else judge_messages
            return [make(case) for case in cases], sampling, opening
        from wtv.engine.text.encoding import encode

        if self._omni_source:
            texts = map(self._omni_prompt, cases)
            prompts = [Prompt(text, (0, len(text)), chat=False) for text in texts]
        else:
            turns = [judge_messages(case)[0]["content"] for case in cases]
            prompts = self._style.render(self.model.tokenizer, turns)
            markers = reasoning.left_open(prompts[0].text)
            opening = markers.begin + markers.inside if markers else ""
        thinks = prompts[0].markers is not None
        if thinks:  # it may rehearse the report's last line while it reasons, so that ends nothing
            sampling = asking.with_defaults(
                sampling, asking.thinking_defaults(self.model.checkpoint)
            )
        else:
            ending = replace(sampling, stop=[END_OF_TURN, LAST_LINE])
            sampling = asking.with_defaults(ending, Sampling(REPORT_TOKENS, 0.0))
        log.info(asking.in_words(sampling, thinks))
        tokens = encode(self.model.tokenizer, prompts)
        return [tokens[row] for row in range(len(tokens))], sampling, opening

    def _omni_prompt(self, case: Case) -> str:
        """Omni-Judge's prompt, which ends with the report's first heading."""
        assert self._omni_source
        return self._omni_source.tokenizer.get_context(case.problem, case.reference, case.student)


def _omni_source(model: ModelHandle, options: ModelOptions) -> ModelSource | None:
    """Omni-Judge, whose tokenizer's code builds the prompt that it was trained on. Else None."""
    source = model.source
    if source is None:
        if not _is_omni_judge(model.name, Path(model.name)):
            return None
        if not options.trust_remote_code:
            raise _needs_trust(model.name)
        source = open_model(model.name, options, head=False)
    if hasattr(source.tokenizer, "get_context"):
        return source
    if not _is_omni_judge(source.name, source.checkpoint.folder):
        return None
    if source.options.trust_remote_code:
        raise WtvError(
            f"{source.name} is Omni-Judge, and its tokenizer lacks the code that builds its "
            "prompt. Use all the files of KbsdJames/Omni-Judge."
        )
    raise _needs_trust(source.name)


def _is_omni_judge(name: str, folder: Path) -> bool:
    files = [*folder.glob("*.py"), *folder.glob("tokenizer_config.json")]
    texts = [file.read_text(encoding="utf-8", errors="replace") for file in files]
    has_its_code = any("Tokenizer" in text and "def get_context(" in text for text in texts)
    return has_its_code or any(map(_OMNI_JUDGE.search, [Path(name).name, *texts]))


def _needs_trust(name: str) -> WtvError:
    return WtvError(
        f"{name} is Omni-Judge, which builds its prompt with code of its own. Read that code, and "
        "if you trust it, add --trust-remote-code."
    )
