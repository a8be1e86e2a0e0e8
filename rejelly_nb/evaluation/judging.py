"""Calling a score function on each answer. One that calls agents, a judge, runs as a job."""

import asyncio
from collections.abc import Callable
from inspect import isawaitable, iscoroutine
from numbers import Real
from typing import Any, NoReturn, cast

import numpy as np
import pandas as pd

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.middleware import settle
from rejelly_nb.core.runtime.context import AgentConfig, Context, current
from rejelly_nb.core.tasks import first_in_group
from rejelly_nb.errors import AttemptsExhaustedError, BudgetExceededError, ModelError
from rejelly_nb.jobs.inputs import Rows
from rejelly_nb.jobs.job import Job

RowScore = Callable[[int], Any]
"""The user's function, given the position of a row."""

# These leave one row with no score. Any other error is a bug in the function.
_JUDGES_FAILURES = (ModelError, AttemptsExhaustedError, BudgetExceededError)


class _NeedsRun(BaseException):
    """It is no `Exception`, so that a score function's own `except` doesn't hide it."""


class _Tripwire:
    """Stands in for the current context, and so stops any call of an agent before it begins."""

    def __getattr__(self, name: str) -> NoReturn:
        raise _NeedsRun


def score_plainly(score: RowScore, positions: list[int]) -> dict[int, float]:
    """Score rows with no job, which is much quicker, until the function awaits or calls agents."""
    scores: dict[int, float] = {}
    token = current.set(cast(Context, _Tripwire()))
    try:
        for position in positions:
            if isawaitable(given := score(position)):
                _discard(given)
                break
            scores[position] = _checked(given)
    except* _NeedsRun:
        pass
    finally:
        current.reset(token)
    return scores


def _discard(awaitable: object) -> None:
    if iscoroutine(awaitable):
        awaitable.close()
    elif isinstance(awaitable, asyncio.Future):
        awaitable.cancel()
        awaitable.add_done_callback(lambda done: done.cancelled() or done.exception())


def _checked(given: Any) -> float:
    if pd.isna(given) is True:
        return np.nan
    if not isinstance(given, Real | np.bool_) or np.isinf(float(given)):
        raise TypeError(
            f"score must give a bool, a finite number or None, not {given!r:.60}. Fix it "
            "and compare again: stored replies are not paid for twice."
        )
    return float(given)


class Judge:
    """A score function as an agent, and the job in which it scores the rows at these positions.

    Its one argument is the hash of a row, so that its stored replies don't depend on the rows'
    order, and arms that give the same answer get the same score.
    """

    def __init__(self, score: RowScore, scored: Job, positions: list[int], name: str) -> None:
        self._score, self._positions = score, positions
        self._by_salt = {scored.rows.salts[position]: position for position in positions}
        self._bug: Exception | None = None
        agent = Agent(self._score_row, AgentConfig("score"))
        salts = pd.DataFrame({"row": list(self._by_salt)}, scored.rows.index_of(positions))
        self.job = scored.followed_by(agent, Rows(agent, salts, None), name)

    async def run(self, title: str) -> dict[int, float]:
        """The scores by position. A bug in the function stops the job, and is raised."""
        await self.job.run(title)
        if self._bug:
            raise self._bug
        ended = self.job.outcomes.items()
        return {self._positions[n]: each.value for n, each in ended if each.status == "ok"}

    async def _score_row(self, row: str) -> float:
        try:
            return _checked(await settle(self._score(self._by_salt[row])))
        except Exception as error:
            if not isinstance(first_in_group(error), _JUDGES_FAILURES):
                self._bug = self._bug or error
                self.job.skip_the_rest()
            raise
