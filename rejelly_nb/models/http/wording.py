"""The words in which providers report each kind of fault, from their docs and bug reports."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


OVERFLOW = _any_of(
    r"context.(length|window|size|limit)",
    r"(prompt|input)( is)? too long",
    r"maximum (prompt|model) length",
    r"exceeds the maximum number of tokens",
    r"reduce the length",
    r"(input|prompt) tokens? (count )?(of )?[\d(), ]*exceeds? ",
    r"prompt exceeds max",
    r"exceeded model token limit",
    r"`inputs` (tokens \+|must have less than)",
    r"range of input length",
    r"string_above_max_length",
)
NO_CREDIT = _any_of(
    r"insufficient.(quota|balance|credits)",
    r"credit.balance",
    r"billing_not_active",
    r"(have any|all available) credits",
)
SPEND_LIMIT = _any_of(
    r"spend(ing)?.(limit|cap)",
    r"billing_hard",
    r"API usage limits",
    r"key limit exceeded",
    r"budget_exceeded|budget has been exceeded",
)
PER_DAY = _any_of(r"per.day")
# OpenAI and Groq count a prompt and its reply's limit together against the tokens of a minute.
OVER_THE_RATE = _any_of(r"Limit:? (\d+), Requested:? (\d+)")
BAD_KEY = _any_of(r"(invalid|incorrect|valid).api.?key", r"api.key.(not.valid|invalid|expired)")
NO_ACCESS = _any_of(
    r"(not have|n't have|no) access to (the |this )?model",
    r"not allowed to access model",
    r"model.permission.blocked",
    r"verified to (use|access) th(e|is) model",
)
NO_MODEL = _any_of(
    r"model.not.(found|exist)",
    r"invalid.model",
    r"not a valid model",
    r"model_decommissioned",
    r"model .{1,100} (not found|does not exist|has been (deprecated|retired|shut down))",
)
FILTERED = _any_of(
    r"content.(filter|policy)",
    r"flagged",
    r"policy.violation",
    r"(bio|cyber)_policy",
    "usage polic",
)

_WAIT = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?[a-z]+)+)", re.IGNORECASE)
_RETRY_DELAY = re.compile(r'retryDelay\\*": ?\\*"([\d.]+s)')  # Gemini's, in its error's details
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|millis|h|m|s)", re.IGNORECASE)
_SECONDS = {"ms": 0.001, "millis": 0.001, "s": 1, "m": 60, "h": 3600}


def stated_wait(text: str) -> float | None:
    """The seconds that an error asks us to wait, as in "Please try again in 1m26.4s"."""
    durations = map(_DURATION.findall, _WAIT.findall(text) + _RETRY_DELAY.findall(text))
    waits = [sum(float(n) * _SECONDS[unit.lower()] for n, unit in parts) for parts in durations]
    return max(waits, default=0) or None
