"""Turning server and network failures into a `ModelError`, with advice and a retry count."""

import re
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from rejelly_nb.core.values.json import clean_text, dumps
from rejelly_nb.core.values.secrets import MASK, scrub
from rejelly_nb.errors import (
    ApiKeyError,
    ContextOverflowError,
    ModelError,
    QuotaExceededError,
    RateLimitError,
    RefusalError,
    ServerUnreachableError,
    StreamStalledError,
    UnknownModelError,
)
from rejelly_nb.models.http import wording
from rejelly_nb.models.http.endpoint import Endpoint
from rejelly_nb.models.presets import Preset

Diagnosis = tuple[type[ModelError], str]
"""The kind of an error, and what to do about it."""

PROXY_ADVICE = "Check the HTTP proxy that HTTPS_PROXY or HTTP_PROXY names, and its password."
_MAX_MESSAGE_CHARS = 600
_GATEWAY_TIMEOUTS = (504, 524)
_LONGEST_DAILY_WAIT = 300  # some daily quotas refill all through the day
_STATUS_OF_CODE = {
    "rate_limit": 429,
    **dict.fromkeys(["invalid_", "unsupported_", "image", "data_residency"], 400),
    "authentication": 401,
}


class ServerFault(Exception):
    """An error that a server reported: by HTTP status, or `in_stream`, after it had accepted."""

    def __init__(
        self, error: Any, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        error = _innermost(error)
        fields = error if isinstance(error, dict) else {"message": error}
        text = fields.get("message") or fields.get("detail") or error
        text = text if isinstance(text, str) else dumps(text).decode()
        metadata = fields.get("metadata")  # OpenRouter puts the upstream error here
        notes = [fields.get("param"), metadata.get("raw") if isinstance(metadata, dict) else None]
        text += "".join(f" ({note})" for note in notes if note and str(note) not in text)
        self.message = clean_text(" ".join(scrub(text)[: _MAX_MESSAGE_CHARS * 4].split()))
        self.code = f"{fields.get('code') or ''} {fields.get('type') or ''}"
        self.in_stream = status is None
        self.after_work = False
        self.status = status or _status_of(self.code)
        self._should_retry = (headers or {}).get("x-should-retry")
        # Gemini says in `details` which quota it was, and how long to wait.
        details = dumps(fields.get("details")).decode() + self.message
        self._resets_daily = "PerDay" in details
        self.retry_after = _retry_after(headers or {})
        if self.retry_after is None and self.status == 429:
            self.retry_after = wording.stated_wait(details)

    def to_error(self, name: str, endpoint: Endpoint, key: str, retries: int) -> ModelError:
        kind, advice = self._diagnose(endpoint, key)
        # `scrub` leaves short keys alone, as they may be ordinary words.
        said = self.message.replace(key, MASK) if kind is ApiKeyError and key else self.message
        said = said[:_MAX_MESSAGE_CHARS].rstrip(".") or "no reason given"
        what = "broke off" if self.in_stream else f"answered {self.status}"
        return kind(
            f"{name} {what}: {said}. {advice}".rstrip(),
            status=self.status,
            retries=retries if self._is_worth_retrying(kind) else 0,
            retry_after=self.retry_after,
            billable=self._may_follow_work(kind),
        )

    def _may_follow_work(self, kind: type[ModelError]) -> bool:
        """Whether the model may have worked first, as opposed to the request being turned away."""
        if self.in_stream:
            return self.after_work or kind in (ModelError, RefusalError)
        return self.status in _GATEWAY_TIMEOUTS

    def _is_worth_retrying(self, kind: type[ModelError]) -> bool:
        if kind not in (ModelError, RateLimitError):
            return False
        if self._should_retry in ("true", "false"):
            return self._should_retry == "true"
        return self.status in (None, 408, 409, 429) or (self.status or 0) >= 500

    def _diagnose(self, endpoint: Endpoint, key: str) -> Diagnosis:
        status, text = self.status or 0, f"{self.code} {self.message}"
        if diagnosis := self._diagnose_limit(text):
            return diagnosis
        if wording.FILTERED.search(text):
            return RefusalError, "Change the prompt, as this one would be refused again."
        if wording.NO_ACCESS.search(text):
            return UnknownModelError, "Give your key access to this model, or choose another."
        if status in (401, 403) or wording.BAD_KEY.search(text):
            return ApiKeyError, self._key_advice(endpoint, key)
        if status == 413 or wording.OVERFLOW.search(text):
            return ContextOverflowError, overflow_advice(endpoint.preset)
        if status in (404, 410) or wording.NO_MODEL.search(text):
            return UnknownModelError, f"Check the model's name, and that {endpoint.url} serves it."
        if status in (301, 302, 303, 307, 308, 405):
            return ServerUnreachableError, f"Check that {endpoint.url} is the base URL of the API."
        if status == 407:
            return ServerUnreachableError, PROXY_ADVICE
        return ModelError, ""

    def _diagnose_limit(self, text: str) -> Diagnosis | None:
        """Tell the limits that a short wait lifts from those that it doesn't."""
        if wording.SPEND_LIMIT.search(text):
            return QuotaExceededError, "Raise the spend limit that is set with the provider."
        if self.status == 402 or wording.NO_CREDIT.search(text):
            return QuotaExceededError, "Add credit with the provider, or choose another model."
        if (rate := wording.OVER_THE_RATE.search(text)) and int(rate[2]) > int(rate[1]):
            return ContextOverflowError, (
                "No wait helps, as this one request is more than your plan's limit. "
                "Shorten the prompt, lower max_tokens, or raise the plan's limit."
            )
        if self.status != 429:
            return None
        lifts_soon = self.retry_after is not None and self.retry_after <= _LONGEST_DAILY_WAIT
        if self._resets_daily or (wording.PER_DAY.search(text) and not lifts_soon):
            return QuotaExceededError, (
                "The day's quota is used up. Go on when it resets, raise your plan, or choose "
                "another model."
            )
        return RateLimitError, "Lower the concurrency, or pace the model with with_limit."

    def _key_advice(self, endpoint: Endpoint, key: str) -> str:
        argument = f"{endpoint.adapter}(api_key=…)"
        source = " or ".join(filter(None, [endpoint.key_source(), argument]))
        if not key:
            return f"No key was sent: set {source}."
        if self.status == 403:
            return f"Check that the key in {source} may do this, and from where you are."
        return f"Check {source}."


def overflow_advice(preset: Preset) -> str:
    advice = "Shorten the prompt, the history or the tools' results"
    if preset.window_setting:
        return f"{advice}, or restart the server with a higher {preset.window_setting}."
    return f"{advice}."


class BrokenConnection(Exception):
    """The network failed. `sent` says whether the server may have got the request."""

    def __init__(
        self, reason: str, *, sent: bool = True, stalled: bool = False, advice: str | None = None
    ) -> None:
        self.reason, self.sent, self.stalled = reason, sent, stalled
        self.advice = advice or "Start the server, or check the URL and the network."

    def to_error(self, name: str, endpoint: Endpoint, timeout: float, retries: int) -> ModelError:
        if not self.sent:
            return ServerUnreachableError(
                f"Can't connect to {name} at {endpoint.url} ({scrub(self.reason):.200}). "
                f"{self.advice}",
                retries=retries,
            )
        if self.stalled:
            return StreamStalledError(
                f"{name} sent nothing for {timeout:g} s. If it needs that long to think, "
                f"raise {endpoint.adapter}(..., timeout=…).",
                retries=min(retries, 1),
                billable=True,
            )
        return ModelError(
            f"The connection to {name} broke before its reply was whole "
            f"({scrub(self.reason):.200}). Try again later.",
            retries=retries,
            billable=True,
        )


def _innermost(error: Any) -> Any:
    if isinstance(error, list) and error:  # as Gemini sends it
        error = error[0]
    return error.get("error") or error if isinstance(error, dict) else error


def _status_of(code: str) -> int | None:
    if number := re.match(r"[45]\d\d\b", code):
        return int(number[0])
    return next((status for word, status in _STATUS_OF_CODE.items() if word in code), None)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, scale in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * scale)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time())
    return None
