"""Saying what to cache, which both of OpenAI's APIs do in the same way."""

from typing import Any

from rejelly_nb.models.remote.negotiation import WireRequest

MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def cache_settings(request: WireRequest) -> dict[str, Any]:
    """Left to itself, the server writes every prompt to its end, and charges for that."""
    if request.marks is None:
        return {}
    only_marks = {"prompt_cache_options": {"mode": "explicit"}}
    # The key helps the server to send requests with one prefix to the machine that has it.
    return {**only_marks, "prompt_cache_key": "rejelly_nb"} if request.marks else only_marks
