"""A judge's reports, from an endpoint or a local model. None is asked for twice."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from wtv.answers import columns
from wtv.answers.answer import Answer, Record
from wtv.engine.model.source import ModelLike, ModelSource, open_model
from wtv.engine.text import reasoning
from wtv.engine.text.prompts import Messages, Prompt, PromptStyle
from wtv.errors import WtvError
from wtv.grading.judge import FIRST_HEADING, LAST_LINE, TASK, Case, judge_messages
from wtv.io.identity import Identity, digest
from wtv.io.journal import KeyedJournal
from wtv.io.lock import Lock
from wtv.jobs import asking
from wtv.options import EndpointOptions, ModelOptions, Sampling
from wtv.remote.chat import Chat, as_columns, read_reply, require_raw_route
from wtv.remote.connection import Body
from wtv.remote.faults import Failed
from wtv.remote.server import Server

log = logging.getLogger(__name__)

REPORT_TOKENS = 1024
END_OF_TURN = "<|eot_id|>"  # Omni-Judge ends on it, and its configuration does not say so
_OMNI_JUDGE = re.compile(r"omni[-_ ]?judge", re.I)

Keep = Callable[[list[tuple[Case, Record]]], None]


def open_judge(
    model: ModelLike,
    endpoint: EndpointOptions | None,
    options: ModelOptions,
    sampling: Sampling,
    template_args: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
) -> "Judge":
    """Call it before the rules' work: it refuses a missing key, and options that do not apply."""
    style = PromptStyle.from_options(template_args=template_args)
    if endpoint is not None:
        return _RemoteJudge(str(model), Server(endpoint), sampling, style, options)
    if sampling.extra_body:
        raise WtvError("--extra-body needs --base-url.")
    return _LocalJudge(open_model(model, options), sampling, style, batch_size)


class Judge(ABC):
    def __init__(self, name: str, sampling: Sampling, style: PromptStyle) -> None:
        self.name = name
        self._sampling, self._style = sampling, style
        self._omni_tokenizer: Any = None

    @abstractmethod
    def _model_identity(self) -> Identity: ...

    @abstractmethod
    def _ask(self, cases: list[Case], keep: Keep) -> None: ...

    @cached_property
    def identity(self) -> Identity:
        """Without the token limit, which changes only the reports that ran into it."""
        sampling = replace(self._sampling, max_new_tokens=None)
        settings = asking.recorded_settings(sampling, self._style.template_args)
        wording = self._omni_prompt(Case("", "", "")) if self._omni_tokenizer else TASK
        return replace(self._model_identity(), prompt=digest(wording), settings=settings)

    @property
    def run(self) -> str:
        """A short name for the identity."""
        return self.identity.key()[:16]

    def reports(self, cases: Sequence[Case], store: Path) -> list[Record]:
        """For each case, its report as `model_generation`, or an `error`."""
        limit = self._sampling.max_new_tokens
        replies: dict[Case, Record] = {}
        with Lock(store):
            journal = KeyedJournal(store, self.identity)
            for case in cases:
                known = journal.get(case[:3])
                if known and (known["limit"] == limit or not Answer(known).is_cut_off):
                    replies[case] = known
            if replies:
                log.info(f"{len(replies):,} reports are in {store} already.")

            def keep(made: list[tuple[Case, Record]]) -> None:
                replies.update(made)
                journal.put_all(
                    (case[:3], reply | {"limit": limit})
                    for case, reply in made
                    if reply[columns.GENERATION] is not None
                )

            if new := [case for case in dict.fromkeys(cases) if case not in replies]:
                self._ask(new, keep)
        return [replies[case] for case in cases]

    def _omni_prompt(self, case: Case) -> str:
        """It ends with the report's first heading."""
        return self._omni_tokenizer.get_context(case.problem, case.reference, case.student)


def _omni_tokenizer(source: ModelSource) -> Any:
    """Omni-Judge's, whose code builds the prompt that it was trained on. None for others."""
    if hasattr(source.tokenizer, "get_context"):
        return source.tokenizer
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


class _RemoteJudge(Judge):
    def __init__(
        self,
        name: str,
        server: Server,
        sampling: Sampling,
        style: PromptStyle,
        options: ModelOptions,
    ) -> None:
        super().__init__(name, sampling, style)
        self._server = server
        if _is_omni_judge(name, Path(name)):
            if not options.trust_remote_code:
                raise _needs_trust(name)
            self._omni_tokenizer = _omni_tokenizer(ModelSource(name, options, head=False))
            own = replace(sampling, stop=[END_OF_TURN, LAST_LINE])
            self._sampling = asking.with_defaults(own, Sampling(REPORT_TOKENS, 0.0))

    def _model_identity(self) -> Identity:
        return self._server.identity(self.name)

    def _ask(self, cases: list[Case], keep: Keep) -> None:
        if self._omni_tokenizer:
            require_raw_route(self._server, self.name)
        chat = Chat(self.name, self._sampling, self._style.template_args, self._server.is_openai)
        bodies = {case: chat.body(self._prompt(case), seed=0) for case in cases}

        def keep_one(case: Case, result: Record | Failed) -> None:
            keep([(case, as_columns(result))])

        self._server.send_all(bodies, self._read, keep_one, "reports")

    def _prompt(self, case: Case) -> str | Messages:
        return self._omni_prompt(case) if self._omni_tokenizer else judge_messages(case)

    def _read(self, request: Body, reply: Any) -> Record:
        report = read_reply(request, reply)
        served = str(report[columns.SERVED_MODEL])
        if self._omni_tokenizer:
            report[columns.GENERATION] = f"{FIRST_HEADING}\n{report[columns.GENERATION].strip()}"
        elif _OMNI_JUDGE.search(served):
            raise WtvError(
                f"The server's {self.name} is {served}, which needs a prompt of its own. Give "
                "--judge KbsdJames/Omni-Judge --trust-remote-code, and serve it under that name."
            )
        return report


class _LocalJudge(Judge):
    def __init__(
        self, source: ModelSource, sampling: Sampling, style: PromptStyle, batch_size: int | None
    ) -> None:
        super().__init__(source.name, sampling, style)
        self._source, self._batch_size = source, batch_size
        self._omni_tokenizer = _omni_tokenizer(source)
        if self._omni_tokenizer:
            style = replace(style, mode="raw")
        elif not source.tokenizer.chat_template:
            raise WtvError(f"{self.name} has no chat template. A judge must be a chat model.")
        self._style = asking.with_reasoning_effort(style, source.tokenizer, sampling)
        self._style.check_template_args(source.tokenizer)

    def _model_identity(self) -> Identity:
        return self._source.identity

    def _ask(self, cases: list[Case], keep: Keep) -> None:
        # These import torch, which an endpoint does not need.
        from wtv.jobs.distributed import Workers, share_out

        share_out(Workers(), cases, self._generate, keep, "reports")

    def _prompt(self, case: Case) -> Prompt:
        if self._omni_tokenizer:
            text = self._omni_prompt(case)
            return Prompt(text, (0, len(text)), chat=False)
        (turn,) = judge_messages(case)
        return self._style.render(self._source.tokenizer, [turn["content"]])[0]

    def _chosen_sampling(self, prompt: Prompt) -> Sampling:
        thinks = prompt.markers is not None
        if thinks:  # it may rehearse the report's last line while it reasons, so that ends nothing
            defaults = asking.thinking_defaults(self._source.checkpoint)
            sampling = asking.with_defaults(self._sampling, defaults)
        else:
            stopping = replace(self._sampling, stop=[LAST_LINE])
            sampling = asking.with_defaults(stopping, Sampling(REPORT_TOKENS, 0.0))
        log.info(asking.in_words(sampling, thinks))
        return sampling

    def _opening(self, prompt: Prompt) -> str:
        """The start of the report that the prompt holds already."""
        if self._omni_tokenizer:
            return f"{FIRST_HEADING}\n"
        markers = reasoning.left_open(prompt.text)
        return markers.begin + markers.inside if markers else ""

    def _generate(self, cases: list[Case]) -> Iterator[tuple[Case, Record]]:
        from wtv.engine.generate import engine
        from wtv.engine.text.encoding import encode

        prompts = [self._prompt(case) for case in cases]
        tokens = encode(self._source.tokenizer, prompts)
        model = self._source.load()
        fitting = []
        for row, case in enumerate(cases):
            if model.context and len(tokens[row]) >= model.context:
                fault = f"{len(tokens[row]):,} tokens exceed the judge's context"
                yield case, as_columns(Failed(fault))
            else:
                fitting.append(row)
        end_of_turn = self._source.tokenizer.get_added_vocab().get(END_OF_TURN)
        for made in engine.generate(
            model,
            [tokens[row] for row in fitting],
            self._chosen_sampling(prompts[0]),
            seeds=[0] * len(fitting),
            end_ids=engine.end_tokens(model) | ({end_of_turn} - {None}),
            batch_size=self._batch_size,
        ):
            row = fitting[made.index]
            report = self._opening(prompts[row]) + made.text.strip()
            yield (
                cases[row],
                {columns.GENERATION: report, columns.FINISH_REASON: made.finish_reason},
            )
