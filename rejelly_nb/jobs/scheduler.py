"""Choosing a job's next row, and stopping early if all rows fail."""

import math
from collections import deque
from collections.abc import Sequence

from rejelly_nb.errors import (
    ClusterError,
    HookError,
    ModelConfigError,
    ModelError,
    RejellyError,
    ToolThreadError,
    UnpricedModelError,
    UnrecordedSpendError,
)

_SETUP_FAULTS = (
    ModelConfigError,
    UnpricedModelError,
    HookError,
    ToolThreadError,
    ClusterError,
    UnrecordedSpendError,
)
_LIKELY_BUGS = (NameError, AttributeError, TypeError, ImportError, LookupError, RejellyError)
_FAILURES_BEFORE_PROBING = 10
_PROBES = 5


class Scheduler:
    """Hands out rows in order, until failures look like one fault that hits them all.

    Bad rows often lie together, so it then tries a few from all over the rest. If those fail too,
    it hands out no more, and `stopped_by` says why.
    """

    def __init__(self) -> None:
        self.pending: deque[int] = deque()
        self.last_error: BaseException | None = None
        self._fault: BaseException | None = None
        self._any_succeeded = False
        self._streak = 0
        self._allowance = math.inf

    def take(self) -> int | None:
        if not self.pending or self._allowance < 1:
            return None
        self._allowance -= 1
        return self.pending.popleft()

    def give_back(self, positions: Sequence[int]) -> None:
        """Hand these rows out again next, as if they had not been taken."""
        self.pending.extendleft(reversed(positions))
        self._allowance += len(positions)

    def report(self, error: BaseException | None, capped: bool) -> None:
        """Say how a row ended. `capped` means that a cap on the whole job refused it."""
        self.last_error = error
        self._any_succeeded |= error is None
        if not (capped or self._may_hit_all(error)):
            self._fault, self._streak, self._allowance = None, 0, math.inf
            return
        self._fault, self._streak = error, self._streak + 1
        suspicious = self._streak >= _FAILURES_BEFORE_PROBING or isinstance(error, _SETUP_FAULTS)
        if suspicious and self._allowance == math.inf:
            self._probe()

    @property
    def stopped_by(self) -> BaseException | None:
        return self._fault if self.pending and self._allowance < 1 else None

    def raise_setup_fault(self) -> None:
        """Raise a setup error such as a wrong API key, so that a notebook doesn't just carry on."""
        fault = self.stopped_by if self._any_succeeded else self._fault
        if isinstance(fault, _SETUP_FAULTS):
            raise fault

    def _may_hit_all(self, error: BaseException | None) -> bool:
        outage = isinstance(error, ModelError) and error.retries > 0
        bug = isinstance(error, _LIKELY_BUGS) and not self._any_succeeded
        return outage or bug or isinstance(error, _SETUP_FAULTS)

    def _probe(self) -> None:
        self._allowance, pending = _PROBES, self.pending
        if len(pending) > _PROBES:
            for place in (step * len(pending) // _PROBES - 1 for step in range(1, _PROBES + 1)):
                position = pending[place]
                del pending[place]
                pending.appendleft(position)
