"""Checking a model's arguments, so that a mistake is caught before anything is sent."""

from collections.abc import Mapping
from typing import Any

from rejelly_nb.core.llm.options import OUTPUT_LIMIT_OPTIONS
from rejelly_nb.errors import ModelConfigError

# Sent as settings, these would break the request, or take a prompt or a key to the wrong place.
_MISPLACED = {
    **dict.fromkeys(["model", "messages", "input", "stream", "n"], "Leave it out"),
    **dict.fromkeys(["api_base", "baseurl", "url", "endpoint", "host"], "Use base_url="),
    **dict.fromkeys(["key", "apikey", "token", "api_token"], "Use api_key="),
    **dict.fromkeys(["extra_headers", "default_headers"], "Use headers="),
    "max_retries": "Use retries=",
    "tools": "Use equip_tool",
    "tool_choice": "Pass it to execute_turn in a policy",
    "response_format": "Pass the answer's type to prompt_agent",
}
_REDUNDANT = (("n", 1), ("stream", True))


def split_settings(given: Mapping[str, Any]) -> tuple[dict[str, Any], int | None]:
    """Separate the limit on a reply, under any of its names, from the other request settings."""
    merged = {**given, **(given.get("extra_body") or {}), "extra_body": None}
    settings = {k: v for k, v in merged.items() if v is not None and (k, v) not in _REDUNDANT}
    for key in settings:
        if advice := _MISPLACED.get(key.lower()):
            raise ModelConfigError(f"`{key}` can't be a setting of a request. {advice}.")
    limits = [settings.pop(key) for key in OUTPUT_LIMIT_OPTIONS if key in settings]
    for limit in limits:
        check_count("max_tokens", limit)
    return settings, min(limits, default=None)


def checked_headers(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        line = f"{name}{value}"
        if not (isinstance(value, str) and line.isascii() and line.isprintable()):
            raise ModelConfigError(f"The header {name!r} must be one line of ASCII text.")
    return {name.lower(): value for name, value in headers.items()}


def check(holds: object, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise ModelConfigError(f"{name} must be {wanted}, not {value!r:.60}.")


def check_count(name: str, value: object) -> None:
    check(type(value) is int and value > 0, name, "a whole number above 0", value)


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    check(value in choices, name, f"one of {', '.join(filter(None, choices))}", value)
