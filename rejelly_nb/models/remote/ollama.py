"""Finding out whether Ollama cut a prompt to fit its context window, which it does in silence.

It drops the oldest messages until the rest fit, and cuts the last if that is still too long.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rejelly_nb.core.llm.content import text_of
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import StreamOptions
from rejelly_nb.core.llm.tokens import prompt_tokens
from rejelly_nb.core.values.json import dumps
from rejelly_nb.models.http.client import fetch_json
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.http.wording import OVERFLOW
from rejelly_nb.models.remote.arguments import as_object
from rejelly_nb.models.remote.negotiation import WireRequest

_SMALLEST_WINDOW = 1_000  # its defaults are far larger, so short prompts are not checked


async def window_that_cut(
    request: WireRequest, counted: int, headers: Mapping[str, str], timeout: float
) -> int | None:
    """The size of the context window, if the prompt that was `counted` had been cut to fit it."""
    options = StreamOptions(tools=request.tools)
    most = prompt_tokens(request.messages, options, worst=True)
    if most < _SMALLEST_WINDOW:
        return None
    root = request.endpoint.url.removesuffix("/v1")
    window = await _window(root, request.model, headers, timeout)
    if window is None or most <= window:
        return None
    if counted >= window:
        return window
    # Asking makes it read the prompt again, so we ask only if something may be missing.
    earlier = [message for message in request.messages[:-1] if message["role"] != "system"]
    sizes = [prompt_tokens([message], StreamOptions(), worst=True) for message in earlier]
    likely = prompt_tokens(request.messages, options, worst=False)
    if counted + max(sizes, default=0) < window and likely < window:
        return None
    return window if await _is_refused_whole(root, request, headers, timeout) else None


async def _window(root: str, model: str, headers: Mapping[str, str], timeout: float) -> int | None:
    """This is read each time, since the user may have restarted the server with another."""
    with suppress(
        ServerFault, BrokenConnection, ValueError, TypeError, LookupError, AttributeError
    ):
        for loaded in (await fetch_json(f"{root}/api/ps", headers, None, timeout))["models"]:
            if loaded["name"].lower() in (model.lower(), f"{model.lower()}:latest"):
                return int(loaded["context_length"]) or None
    return None


async def _is_refused_whole(
    root: str, request: WireRequest, headers: Mapping[str, str], timeout: float
) -> bool:
    """Only Ollama's own API can be told not to cut."""
    body = {
        "model": request.model,
        "messages": [_message(message) for message in request.messages],
        "tools": [{"type": "function", "function": tool} for tool in request.tools],
        "truncate": False,
        "stream": False,
        "options": {"num_predict": 1},
    }
    try:
        await fetch_json(f"{root}/api/chat", headers, dumps(body), timeout)
    except ServerFault as fault:
        return bool(OVERFLOW.search(fault.message))
    except (BrokenConnection, ValueError):
        pass
    return False


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"function": {"name": call["name"], "arguments": as_object(call["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    content = message["content"]
    parts = [] if isinstance(content, str) else content
    images = [part["image"]["url"].partition(",")[2] for part in parts if part["type"] == "image"]
    text = text_of(content)
    return {"role": message["role"], "content": text, "images": images, "tool_calls": calls}
