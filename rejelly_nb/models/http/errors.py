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
from rejelly_nb.models.http.endpoint import Endpoint

_MAX_MESSAGE_CHARS = 600
OVERFLOW = re.compile(
    r"context.(length|window|size|limit)|prompt is too long|maximum prompt length"
    r"|exceeds the maximum number of tokens|reduce the length",
    re.IGNORECASE,
)
_NO_QUOTA = re.compile(r"insufficient.(quota|balance|credits)|credit balance|billing_hard", re.I)
_BAD_KEY = re.compile(r"(invalid|incorrect|valid).api.?key|api.key.(not.valid|invalid)", re.I)
_NO_MODEL = re.compile(
    r"model.not.(found|exist)|invalid.model|not a valid model|model_decommissioned"
    r"|model .{1,100} (not found|does not exist)",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content.(filter|policy)|flagged", re.IGNORECASE)
_GATEWAY_TIMEOUTS = (504, 524)
_STATUS_OF_CODE = {"rate_limit": 429, "invalid_": 400, "authentication": 401}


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
        self.retry_after = _retry_after(headers or {})

    def to_error(self, name: str, endpoint: Endpoint, key: str, retries: int) -> ModelError:
        kind, advice = self._diagnose(endpoint, key)
        transient = self.status in (None, 408, 409, 429) or (self.status or 0) >= 500
        # `scrub` leaves short keys alone, as they may be ordinary words.
        said = self.message.replace(key, MASK) if kind is ApiKeyError and key else self.message
        said = said[:_MAX_MESSAGE_CHARS].rstrip(".") or "no reason given"
        what = "broke off" if self.in_stream else f"answered {self.status}"
        return kind(
            f"{name} {what}: {said}. {advice}".rstrip(),
            status=self.status,
            retries=retries if transient and kind in (ModelError, RateLimitError) else 0,
            retry_after=self.retry_after,
            billable=self._may_follow_work(kind),
        )

    def _may_follow_work(self, kind: type[ModelError]) -> bool:
        """Whether the model may have worked first, as opposed to the request being turned away."""
        if self.in_stream:
            return self.after_work or kind in (ModelError, RefusalError)
        return self.status in _GATEWAY_TIMEOUTS

    def _diagnose(self, endpoint: Endpoint, key: str) -> tuple[type[ModelError], str]:
        status, text = self.status or 0, f"{self.code} {self.message}"
        if status == 402 or _NO_QUOTA.search(text):
            return QuotaExceededError, "Add credit with the provider, or choose another model."
        if status == 429:
            return RateLimitError, "Lower the concurrency, or pace the model with with_limit."
        if _FILTERED.search(text):
            return RefusalError, ""
        if status in (401, 403) or _BAD_KEY.search(text):
            source = " or ".join(filter(None, [endpoint.key_variable, "OpenAIModel(api_key=…)"]))
            return ApiKeyError, f"Check {source}." if key else f"No key was sent: set {source}."
        if status == 413 or OVERFLOW.search(text):
            return ContextOverflowError, "Shorten the prompt, the history or the tools' results."
        if status == 404 or _NO_MODEL.search(text):
            return UnknownModelError, f"Check the model's name, and that {endpoint.url} serves it."
        if status in (301, 302, 303, 307, 308, 405):
            return ServerUnreachableError, f"Check that {endpoint.url} is the base URL of the API."
        return ModelError, ""


class BrokenConnection(Exception):
    """The network failed. `sent` says whether the server may have got the request."""

    def __init__(self, reason: str, *, sent: bool = True, stalled: bool = False) -> None:
        self.reason, self.sent, self.stalled = reason, sent, stalled

    def to_error(self, name: str, endpoint: Endpoint, timeout: float, retries: int) -> ModelError:
        if not self.sent:
            return ServerUnreachableError(
                f"Nothing answers for {name} at {endpoint.url} ({scrub(self.reason):.200}). "
                "Start the server, or check the URL and the network.",
                retries=retries,
            )
        if self.stalled:
            return StreamStalledError(
                f"{name} sent nothing for {timeout:g} s. If it needs that long to think, "
                "raise OpenAIModel(..., timeout=…).",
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
