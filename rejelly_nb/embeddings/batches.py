"""Dividing texts into requests, which get smaller when a server or a cap refuses one."""

from collections import deque
from collections.abc import Sequence

from rejelly_nb.core.llm.embedding import BatchLimits
from rejelly_nb.core.llm.tokens import embedding_tokens
from rejelly_nb.errors import (
    BudgetExceededError,
    ContextOverflowError,
    ModelConfigError,
    ModelError,
)


class Batches:
    """Hands out the positions of the texts that are still to be sent."""

    def __init__(self, texts: Sequence[str], positions: Sequence[int], limits: BatchLimits) -> None:
        self._texts, self._pending = texts, deque(positions)
        self._most_texts, self._most_tokens = limits.texts, limits.tokens

    def take(self) -> list[int]:
        """The next batch, which is empty when none is left."""
        batch: list[int] = []
        tokens = 0
        while self._pending and len(batch) < self._most_texts:
            tokens += embedding_tokens(self._texts[self._pending[0]], worst=True)
            if batch and tokens > self._most_tokens:
                break
            batch.append(self._pending.popleft())
        return batch

    def halve(self, refused: list[int]) -> None:
        """Take a batch back, and from now on hand out at most half as many texts."""
        self._pending.extendleft(reversed(refused))
        self._most_texts = min(self._most_texts, (len(refused) + 1) // 2)


def is_refusal_of_input(error: Exception) -> bool:
    """Whether a server may take fewer of the texts. Each words its limits differently."""
    if isinstance(error, ContextOverflowError):
        return True
    if not isinstance(error, ModelError) or isinstance(error, ModelConfigError) or error.billable:
        return False
    return error.status in (400, 422)


def may_pass_if_smaller(error: Exception) -> bool:
    return isinstance(error, BudgetExceededError) or is_refusal_of_input(error)
