"""Problems to the text that a model sees. Nothing here needs torch."""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from wtv.engine.text.reasoning import KNOWN, Markers, markers_of
from wtv.engine.text.thinking import markers_after, reasons_unasked
from wtv.errors import WtvError, listing
from wtv.io.files import PathLike

Messages = list[dict[str, str]]
Span = tuple[int, int]

# The first branch swallows LaTeX such as \begin{problem}, so that it stays text.
PLACEHOLDER = re.compile(r"\\[a-z]+\{problem\}|(\{\{ ?problem ?\}\}|\{problem\})", re.IGNORECASE)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")  # how a chat template asks the date
MARK = "\ue000"  # stands in for a problem; a private-use character that no template holds
# What wtv gives to a chat template itself, and the arguments of `apply_chat_template`.
NOT_VARIABLES = {
    *("messages", "conversation", "chat_template", "add_generation_prompt", "tokenize"),
    *("continue_final_message", "padding", "truncation", "max_length", "tokenizer_kwargs"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


@dataclass(frozen=True)
class Prompt:
    text: str
    span: Span  # the characters that are the problem's own
    chat: bool  # a chat template writes its own special tokens; to raw text the tokenizer adds them
    markers: Markers | None = None  # those in which the model will reason; None if it will not
    messages: Messages | None = field(default=None, compare=False)  # behind a chat prompt
    ids: list[int] | None = field(default=None, compare=False)  # where a server has tokenized it


@dataclass(frozen=True)
class PromptStyle:
    """The prompt options. `before` and `after` surround the problem inside the user's turn."""

    mode: str = "auto"
    system: str | None = None
    before: str = ""
    after: str = ""
    day: str = field(default_factory=lambda: date.today().isoformat())  # for templates that ask
    template_args: Mapping[str, Any] = field(default_factory=dict)  # the chat template's variables

    def __post_init__(self) -> None:
        if ours := NOT_VARIABLES & set(self.template_args):
            raise WtvError(f"--template-args cannot set {listing(sorted(ours))}: wtv sets it.")

    @classmethod
    def from_options(
        cls,
        prompt: str = "auto",
        system: str | None = None,
        template: PathLike | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> "PromptStyle":
        if not isinstance(template_args or {}, Mapping):
            raise WtvError("template_args is a dict, such as {'enable_thinking': False}.")
        before, after = _read_template(Path(template)) if template else ("", "")
        return cls(prompt, system, before, after, template_args=dict(template_args or {}))

    def is_chat(self, tokenizer: Any) -> bool:
        has_template = bool(getattr(tokenizer, "chat_template", None))
        if self.mode == "chat" and not has_template:
            raise WtvError("--prompt chat: this tokenizer has no chat template. Use --prompt raw.")
        return has_template and self.mode != "raw"

    def messages(self, problem: str) -> Messages:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.before + problem + self.after}]

    def of_row(self, system: Any, tokenizer: Any = None) -> "PromptStyle":
        """With --system, or else the row's own, or else the one that the model needs to reason.

        An empty --system gives none at all.
        """
        if self.system is not None:
            return self
        if system:
            return replace(self, system=str(system))
        shipped = getattr(tokenizer, "shipped_system_prompt", "")
        is_needed = any(own.begin in shipped for own in KNOWN) and self.is_chat(tokenizer)
        return replace(self, system=shipped) if is_needed else self

    def render_messages(self, tokenizer: Any, messages: Messages) -> str:
        return self._texts(tokenizer, [messages])[0]

    def _texts(self, tokenizer: Any, conversations: list[Messages]) -> list[str]:
        """Through the chat template with its generation header, or else as paragraphs."""
        if not self.is_chat(tokenizer):
            return ["\n\n".join(turn["content"] for turn in turns) for turns in conversations]
        try:
            return tokenizer.apply_chat_template(
                conversations,
                tokenize=False,
                add_generation_prompt=True,
                chat_template=TODAY.sub(self._pinned, tokenizer.get_chat_template()),
                **self.template_args,
            )
        except TemplateError as error:
            raise WtvError(
                f"The model's chat template refuses this prompt: {error}. Move --system into "
                "a --template file, or use --prompt raw."
            ) from error

    def _pinned(self, call: re.Match[str]) -> str:
        return json.dumps(date.fromisoformat(self.day).strftime(call[2]))

    def frame(self, tokenizer: Any) -> tuple[str, str]:
        """The text before and after the problem."""
        parts = self.render_messages(tokenizer, self.messages(MARK)).split(MARK)
        if len(parts) == 1:
            raise WtvError("The model's chat template drops the user's text. Use --prompt raw.")
        marked = replace(self, system=MARK).messages("")
        if self.system and MARK not in self.render_messages(tokenizer, marked):
            raise WtvError(
                "The model's chat template ignores a system prompt. Move its text into a "
                "--template file, and leave out --system. --system '' drops those of the rows."
            )
        return MARK.join(parts[:-1]), parts[-1]

    def check_template_args(self, tokenizer: Any) -> None:
        """Refuse a variable that would change nothing, such as a mistyped one."""
        if self.template_args and not self.is_chat(tokenizer):
            raise WtvError("--template-args needs a chat template, and this prompt is raw.")
        if unused := [name for name in self.template_args if not has_variable(tokenizer, name)]:
            raise WtvError(
                f"The model's chat template has no variable {listing(unused)}. "
                "Leave it out of --template-args."
            )

    def render(
        self, tokenizer: Any, problems: Sequence[str], systems: Sequence[Any] | None = None
    ) -> list[Prompt]:
        """Each problem's prompt. `systems` has the system prompt that each row brings, or None."""
        self.check_template_args(tokenizer)
        rows_by_system: dict[str | None, list[int]] = {}
        for row, own in enumerate(systems or [None] * len(problems)):
            rows_by_system.setdefault(own and str(own), []).append(row)
        prompts, prompt_of = {}, self.prompt_maker(tokenizer)
        for system, rows in rows_by_system.items():
            style = self.of_row(system, tokenizer)
            before, after = style.frame(tokenizer)
            asked = [style.messages(problems[row]) for row in rows]
            for row, turns, text in zip(rows, asked, style._texts(tokenizer, asked), strict=True):
                # A template may trim or escape the problem, so its place is what the frame leaves.
                start = len(before) if text.startswith(before) else shared_length(text, before)
                end = len(text) - shared_length(text[start:][::-1], after[::-1])
                prompts[row] = prompt_of(text, (start, end), turns)
        return [prompts[row] for row in range(len(problems))]

    def prompt_maker(self, tokenizer: Any) -> Callable[[str, Span, Messages], Prompt]:
        """A function that makes the Prompt of a text that this style has rendered from turns."""
        if not self.is_chat(tokenizer):
            return lambda text, span, _: Prompt(text, span, chat=False)

        def render(turns: Messages, more: dict[str, Any]) -> str:
            style = replace(self, template_args={**self.template_args, **more})
            return style.render_messages(tokenizer, turns)

        known = markers_of(tokenizer)
        unasked = known is not None and reasons_unasked(render, known, tokenizer.name_or_path)

        def prompt_of(text: str, span: Span, turns: Messages) -> Prompt:
            markers = markers_after(text[: span[0]], text[span[1] :], known, unasked)
            return Prompt(text, span, True, markers, turns)

        return prompt_of


def find_problem(text: str, problem: str) -> Span | None:
    """Its characters in a prompt. A template may trim it, and a tokenizer compose its accents."""
    for own in (problem, problem.strip(), unicodedata.normalize("NFC", problem.strip())):
        if (start := text.rfind(own)) >= 0:
            return start, start + len(own)
    return None


def has_variable(tokenizer: Any, name: str) -> bool:
    """Whether the model's chat template reads a variable, such as `enable_thinking`."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    return re.search(rf"\b{re.escape(name)}\b", template) is not None


def shared_length(a: Any, b: Any) -> int:
    """How many leading items two strings, or two lists, have in common."""
    return len(os.path.commonprefix([a, b]))


def _read_template(path: Path) -> tuple[str, str]:
    try:
        # Editors end a file with a newline that its author never meant as the last token.
        text = path.read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise WtvError(f"Cannot read the template {path} as UTF-8 text: {error}") from error
    places = [match for match in PLACEHOLDER.finditer(text) if match[1]]
    if len(places) != 1:
        raise WtvError(
            f"The template {path} must hold {{problem}} once, and holds it {len(places)} times."
        )
    return text[: places[0].start()], text[places[0].end() :]
