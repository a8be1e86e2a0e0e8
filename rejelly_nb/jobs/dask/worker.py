"""A Dask worker's side of a job: it runs agents, and asks the job before every request."""

# mypy: disable-error-code="no-untyped-call, import-untyped"
import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import cloudpickle
from distributed import get_client, secede

from rejelly_nb.core.budget.account import Account
from rejelly_nb.core.budget.admission import Reservation
from rejelly_nb.core.budget.claim import Claim
from rejelly_nb.core.budget.usage import UsageRecord
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import OpenSpan, current_span, error_text
from rejelly_nb.core.events.types import RUN
from rejelly_nb.core.runtime.replay import Entry
from rejelly_nb.core.runtime.resume import ResumedRow, Resuming
from rejelly_nb.core.runtime.run import RunOptions
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.core.tools.fingerprint import watching_job
from rejelly_nb.errors import AgentExitError, BudgetError
from rejelly_nb.jobs.dask.link import Envelope, Link, Plan, pack, portable_claim
from rejelly_nb.jobs.row import call_agent

# The job pings constantly, so after this long without a message we assume that it was killed.
SILENCE_SECONDS = 120


def serve(packed_plan: bytes, name: str) -> None:
    """The task that a worker runs for as long as the job lasts."""
    plan = cloudpickle.loads(packed_plan)
    secede()  # this task mostly waits, so it frees its slot in the worker's thread pool
    with watching_job():
        asyncio.run(_serve(plan, name))


async def _serve(plan: Plan, name: str) -> None:
    link = await Link.open(get_client(), name, on_worker=True)
    rows: dict[int, _Row] = {}
    link.send("ready")
    try:
        messages = link.messages()
        while (message := await asyncio.wait_for(anext(messages), SILENCE_SECONDS)).kind != "stop":
            if message.kind == "run":
                rows[message.row] = _Row(plan, link, message, rows)
            elif row := rows.get(message.row):
                row.receive(message)
    except TimeoutError:
        pass
    finally:
        await cancel_and_wait([row.task for row in rows.values()])
        await link.close()


Send = Callable[[str, Any], None]
"""Sends the job a message about one row."""


class _Row:
    def __init__(self, plan: Plan, link: Link, order: Envelope, rows: dict[int, "_Row"]) -> None:
        self._link, self._number = link, order.row
        self._loop, self._news = asyncio.get_running_loop(), deque[tuple[str, Any]]()
        self._is_due = False
        self._admission = _RemoteAdmission(self._send)
        self.task = asyncio.create_task(self._run(plan, order))
        self.task.add_done_callback(lambda _: rows.pop(order.row)._report())

    def receive(self, message: Envelope) -> None:
        if message.kind == "cancel":
            self.task.cancel()
        else:
            self._admission.answer(*message.open())

    async def _run(self, plan: Plan, order: Envelope) -> Any:
        arguments, stored, trace = order.open()
        options = RunOptions(plan.model, plan.registry, plan.providers, plan.scope, kind="row")
        options.source = _RemoteReplies(self._send, *stored)
        options.account = Account("this row", gates=[self._admission])
        async with (opened := OpenRun(options)):
            opened.span.merge(trace.attributes)
            # The job has opened the row's real span. This one only passes events on to it.
            above = OpenSpan(RUN, opened.span.data)
            above.trace, above.sinks = trace, (self._forward,)
            current_span.set(above)
            try:
                return await call_agent(plan.agent, arguments)
            except SystemExit as stop:  # it would stop the event loop, and every other row too
                raise AgentExitError(f"{plan.agent.id} called sys.exit({stop.code!r}).") from stop

    def _report(self) -> None:
        self._send_news()
        task, send = self.task, partial(self._link.send, "done", self._number)
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        try:
            send((None, _portable(error)) if error else (task.result(), None))
        except Exception as failure:
            send((None, TypeError(f"The answer can't be pickled to leave its worker: {failure}")))

    def _send(self, kind: str, value: Any) -> None:
        """All that the row has to say before it next waits goes as one message, from any thread."""
        self._news.append((kind, value))
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._send_news)

    def _send_news(self) -> None:
        self._is_due = False
        if news := [self._news.popleft() for _ in range(len(self._news))]:
            self._link.send("news", self._number, news)

    def _forward(self, event: Event) -> None:
        self._send("event", event.to_dict())


class _RemoteAdmission:
    """Asks the job to admit each request, since the caps and the throttle are there."""

    def __init__(self, send: Send) -> None:
        self._send, self._request_ids = send, count()
        self._asked: dict[int, asyncio.Future[Any]] = {}

    async def admit(self, claim: Claim) -> Reservation:
        request_id = next(self._request_ids)
        reservation = _RemoteReservation(self._send, request_id)
        self._asked[request_id] = asked = asyncio.get_running_loop().create_future()
        self._send("admit", (request_id, portable_claim(claim)))
        try:
            if isinstance(answer := await asked, BudgetError):
                raise answer
        except BaseException:
            reservation.release()
            raise
        finally:
            del self._asked[request_id]
        claim.output_tokens, claim.bounded = answer
        return reservation

    def answer(self, request_id: int, answer: tuple[int, bool] | BudgetError) -> None:
        if (asked := self._asked.get(request_id)) and not asked.done():
            asked.set_result(answer)


@dataclass(frozen=True, slots=True)
class _RemoteReservation:
    send: Send
    request_id: int

    def settle(self, record: UsageRecord) -> None:
        self.send("settle", (self.request_id, record))

    def release(self) -> None:
        self.send("release", self.request_id)


class _RemoteReplies:
    """Serves the replies that came with the row, and sends new ones to the job's store."""

    serves_tools = True

    def __init__(self, send: Send, stored: dict[str, Entry], resuming: Resuming) -> None:
        self.send, self.stored = send, stored
        self.tools = ResumedRow(self, stored, resuming)

    def get(self, key: str) -> Entry | None:
        if key in self.stored:
            self.send("replay", ("get", key))  # so that the job counts the reply's time
        return self.stored.get(key)

    def put(self, key: str, entry: Entry) -> None:
        self.send("replay", ("put", key, entry))

    def discard(self, keys: Iterable[str]) -> None:
        self.send("replay", ("discard", list(keys)))


def _portable(error: BaseException) -> BaseException:
    """The error if it survives pickling, which many don't, or else a `RuntimeError` of its text."""
    with suppress(Exception):
        if str(cloudpickle.loads(pack(error))) == str(error):
            return error
    return RuntimeError(error_text(error))
