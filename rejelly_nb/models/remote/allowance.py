"""How many tokens a plan or a balance lets one request ask for, as a server's refusal states it."""

import re
from dataclasses import dataclass
from time import monotonic

from rejelly_nb.models.http.wording import OVER_THE_RATE

_OVER_THE_BALANCE = re.compile(r"can only afford (\d+)")  # OpenRouter
_SECONDS_TRUSTED = 300  # the user may add credit or change the plan
_MARGIN = 1.1
LEAST_LIMIT = 64


@dataclass(frozen=True, slots=True)
class Allowance:
    """A prompt uses up `per_prompt_token` of `tokens` for each token that we estimate it has."""

    tokens: int
    per_prompt_token: float
    expires: float

    @classmethod
    def stated_in(cls, error_text: str, prompt_tokens: int, limit: int) -> "Allowance | None":
        """The allowance that refused a request, if a lower limit on the reply would fit it."""
        if found := OVER_THE_RATE.search(error_text):
            tokens, prompt = int(found[1]), max(0, int(found[2]) - limit)
        elif found := _OVER_THE_BALANCE.search(error_text):
            tokens, prompt = int(found[1]), 0
        else:
            return None
        if not LEAST_LIMIT <= tokens - prompt < limit:
            return None
        return cls(tokens, _MARGIN * prompt / prompt_tokens, monotonic() + _SECONDS_TRUSTED)

    @property
    def has_expired(self) -> bool:
        return monotonic() > self.expires

    def longest_reply(self, prompt_tokens: int) -> int:
        return max(LEAST_LIMIT, int(self.tokens - self.per_prompt_token * prompt_tokens))
