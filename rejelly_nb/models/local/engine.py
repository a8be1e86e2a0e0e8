"""Loaded weights, on mistral.rs. All of this blocks, and runs on the local models' one thread."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from threading import Event
from typing import Any

import mistralrs

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.events import Finish, ModelEvent, Text
from rejelly_nb.errors import ContextOverflowError, ModelConfigError, ModelError
from rejelly_nb.models.local.download import fetch
from rejelly_nb.models.local.prompt import LocalPrompt

_ZERO_WIDTH_SPACE = "\u200b"
_MOST_CHARS_PER_TOKEN = 64


class Engine:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        try:
            self._control_tokens = _control_tokens(folder)
            # No prefix cache: it would let earlier requests change the rounding of this one.
            self._runner = mistralrs.Runner(
                mistralrs.Which.Plain(model_id=str(folder)),  # type: ignore[arg-type]
                max_seqs=1,
                prefix_cache_n=0,
                token_source="none",
            )
        except (OSError, ValueError) as error:
            raise ModelConfigError(
                f"{name} can't be loaded as a local model: {str(error).strip():.300}\n"
                "It must be a chat model with config.json, tokenizer.json and safetensors weights."
            ) from None
        self._window = self._runner.max_sequence_length() or sys.maxsize

    def generate(self, prompt: LocalPrompt, sampling: dict[str, Any]) -> Iterator[ModelEvent]:
        """Yield the reply's events. Generation stops when the iterator is discarded."""
        # Counting the tokens of a huge text would take a hundred times its size in memory.
        if sum(len(text) for _, text in prompt.turns) > self._window * _MOST_CHARS_PER_TOKEN:
            raise self._overflow("The prompt is")
        request = mistralrs.ChatCompletionRequest(
            messages=[
                {"role": role, "content": self._as_text(text)} for role, text in prompt.turns
            ],
            model="default",
            stream=True,
            grammar=prompt.grammar,
            grammar_type=prompt.grammar and "lark",
            enable_thinking=False,
            **prompt.sampling | sampling,
        )
        chunks: Any
        try:
            chunks = self._runner.send_chat_completion_request(request)
            for chunk in chunks:
                (choice,) = chunk.choices
                if choice.delta.content:
                    yield Text(choice.delta.content)
                if choice.finish_reason:
                    yield from self._ending(choice.finish_reason, chunk.usage)
        except ValueError as error:
            raise self._explain(str(error)) from None

    def _ending(self, reason: str, usage: Any) -> Iterator[ModelEvent]:
        yield Usage(usage.prompt_tokens, usage.completion_tokens)
        yield Finish(reason)
        if reason == "length" and usage.total_tokens >= self._window:
            raise self._overflow("The prompt and its reply are")

    def _as_text(self, text: str) -> str:
        """Keep a quoted control token, such as <|im_end|>, from ending the turn."""
        return self._control_tokens.sub(lambda match: match[0] + _ZERO_WIDTH_SPACE, text)

    def _explain(self, message: str) -> ModelError:
        if message.startswith("Prompt sequence length"):
            return self._overflow("The prompt is")
        first_line = message.partition("\n")[0]
        return ModelError(f"{self.name} could not answer: {first_line:.500}")

    def _overflow(self, subject: str) -> ContextOverflowError:
        return ContextOverflowError(
            f"{subject} longer than the {self._window:,} tokens that {self.name} can hold. "
            "Shorten the prompt, or use a larger model."
        )


_engines: dict[str | Path, Engine] = {}


def load(source: str | Path, stop: Event) -> Engine:
    """The engine of a folder or repository, made once. `stop` ends a download early."""
    if source not in _engines:
        folder = source if isinstance(source, Path) else fetch(source, stop)
        _engines[source] = Engine(str(source), folder)
    return _engines[source]


def _control_tokens(folder: Path) -> re.Pattern[str]:
    """A pattern that matches the first character of each of the tokenizer's special tokens."""
    added = json.loads((folder / "tokenizer.json").read_bytes()).get("added_tokens", ())
    tokens = [re.escape(token["content"]) for token in added if token["special"]]
    return re.compile(f"(?={'|'.join(tokens) or '(?!)'}).")
