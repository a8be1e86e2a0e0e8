"""Running a begun row as far as its stored work goes, to learn whether its tools have changed."""

from asyncio import CancelledError

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.events.spans import OpenSpan, current_span
from rejelly_nb.core.events.types import RUN, USAGE
from rejelly_nb.core.prompting.tool_reuse import resumed_row
from rejelly_nb.core.runtime.context import current, in_run
from rejelly_nb.core.runtime.run import Run
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.store.row_replies import RowReplies


class Rehearsal:
    """Make one in the row's own task, run the row on its `account`, and then call `report`.

    Until then the job hears nothing of the row: if it is stopped it runs again, and counts once.
    """

    def __init__(self, job: OpenRun) -> None:
        self._job, self.account = job, Account("this run", gates=[self])
        self._sinks = [sink for sink in job.span.sinks if sink != job.run.events.append]
        self._stopped_a_request = False
        # The row inherits this span's sinks. Every row drops the job's own list of events, and so
        # this one is left with no sink but its own.
        silent = OpenSpan(RUN, job.span.data)
        silent.trace, silent.sinks = job.span.trace, (job.run.events.append,)
        current_span.set(silent)

    async def admit(self, claim: Claim) -> Reservation:
        """Stop a request that is no turn of the row's own, such as one for embeddings."""
        self._stopped_a_request, row = True, in_run("map_agent").run
        while row.outer and row.outer is not self._job:
            row = row.outer
        row.run.cancel()
        raise CancelledError

    def report(self, run: Run, replies: RowReplies) -> bool:
        """Whether the row got to its end. If not, the job hears only of what it paid for."""
        ended = not (self._stopped_a_request or replies.would_spend)
        for event in run.events:
            is_usage = event.type == USAGE.name
            if ended or (is_usage and not event.data["reused"]):
                if is_usage:
                    self._job.run.account.book(event.data)
                for sink in self._sinks:
                    sink(event)
        return ended


def stop_outer_rehearsal() -> None:
    """A job inside a row has results of its own, so it would run its tools in the rehearsal."""
    if (context := current.get()) and (row := resumed_row(context.run.replay)):
        row.stop_if_rehearsing()
