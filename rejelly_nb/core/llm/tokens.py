"""Guessing token counts, before a server has given its own or when it gives none."""

from base64 import b64decode
from collections.abc import Sequence
from importlib import import_module
from io import BytesIO
from typing import Any

from rejelly_nb.core.budget.usage import Usage
from rejelly_nb.core.llm.content import Part, documents_in
from rejelly_nb.core.llm.messages import Message, notes_on
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.values.json import dumps

_CHARS_PER_TOKEN = 4
# Allowances for what a server adds to a prompt: (typical, worst case).
_TEMPLATE_TOKENS = (3, 64)
_MESSAGE_TOKENS = (4, 8)
_TOOL_PREAMBLE_TOKENS = (0, 600)
_MARKER_TOKENS = 3  # an embedding model may mark where each text starts and ends

_TYPICAL_IMAGE_TOKENS = 1_000
_SMALL_IMAGE_TOKENS = 2_500  # some servers scale every image up, or charge a flat amount
_PIXELS_PER_TOKEN = 256  # no common model has smaller patches than 16 by 16
_UNMEASURED_IMAGE_TOKENS = 50_000
# A server reads a PDF's page as its text, of up to 3,000 tokens, and as an image, of up to 5,000.
_PAGE_TOKENS = (2_000, 8_000)


def prompt_tokens(messages: Sequence[Message], options: StreamOptions, worst: bool) -> int:
    """Guess a prompt's size. The worst case is a token for every byte."""
    notes = notes_on(messages)
    noted: tuple[int, int, int] = notes.get((prompt_tokens, worst), (0, 0, 0))
    counted, tokens, size = noted
    pieces: list[Any] = []
    for message in messages[counted:]:
        content = message["content"]
        if isinstance(content, str):
            pieces.append(content)
        else:
            pieces += [part["text"] for part in content if part["type"] == "text"]
            tokens += _file_tokens(content, worst)
        if len(message) > 2:
            pieces += [item for key, item in message.items() if key not in ("role", "content")]
    if pieces:
        size += len(dumps(pieces)) - 1  # as if they were more items of the list below
    notes[prompt_tokens, worst] = len(messages), tokens, size
    size += len(dumps([options.schema or "", options.tools or ""]))
    tokens += _TEMPLATE_TOKENS[worst] + _MESSAGE_TOKENS[worst] * len(messages)
    if options.tools:
        tokens += _TOOL_PREAMBLE_TOKENS[worst]
    return tokens + size // (1 if worst else _CHARS_PER_TOKEN)


def _file_tokens(content: list[Part], worst: bool) -> int:
    urls = [part["image"]["url"] for part in content if part["type"] == "image"]
    images = sum(map(_most_image_tokens, urls)) if worst else _TYPICAL_IMAGE_TOKENS * len(urls)
    return images + _PAGE_TOKENS[worst] * sum(pdf["pages"] for pdf in documents_in(content))


def message_size(message: Message) -> int:
    """A guess at its tokens, to weigh it against other parts of a prompt. It is never 0."""
    if len(message) == 2 and isinstance(text := message["content"], str):
        return _MESSAGE_TOKENS[0] + len(text) // _CHARS_PER_TOKEN
    return prompt_tokens([message], StreamOptions(), worst=False)


def setup_size(options: StreamOptions) -> int:
    """The same for a request's tools and schema."""
    return prompt_tokens([], options, worst=False) if options.tools or options.schema else 0


def _most_image_tokens(url: str) -> int:
    if not url.startswith("data:"):
        return _UNMEASURED_IMAGE_TOKENS
    pillow = import_module("PIL.Image")
    try:
        width, height = pillow.open(BytesIO(b64decode(url.partition(",")[2]))).size
    except pillow.DecompressionBombError:
        return 2**32 // _PIXELS_PER_TOKEN
    except (OSError, ValueError):
        return _UNMEASURED_IMAGE_TOKENS
    return max(_SMALL_IMAGE_TOKENS, int(width * height) // _PIXELS_PER_TOKEN)


def embedding_tokens(text: str, worst: bool) -> int:
    """Guess the size of a text to embed. The worst case is a token for every byte."""
    size = len(text) if text.isascii() else len(text.encode())
    return size + _MARKER_TOKENS if worst else -(-size // _CHARS_PER_TOKEN)


def estimate_output(options: StreamOptions, chars: int) -> int:
    written = -(-chars // _CHARS_PER_TOKEN)
    return min(written, options.max_tokens or written)


def estimate_usage(messages: Sequence[Message], options: StreamOptions, chars: int) -> Usage:
    return Usage(prompt_tokens(messages, options, worst=False), estimate_output(options, chars))
