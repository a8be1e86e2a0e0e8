"""A Dask worker's side of a job: it runs agents, and asks the job before every request."""

# mypy: disable-error-code="no-untyped-call, import-untyped"
import asyncio
import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Any

import cloudpickle
from distributed import get_client, secede

from rejelly_nb.core.budget.account import Account, Cap
from rejelly_nb.core.budget.admission import Claim
from rejelly_nb.core.budget.usage import Amount
from rejelly_nb.core.events.bus import Event
from rejelly_nb.core.events.spans import OpenSpan, current_span, error_text
from rejelly_nb.core.events.types import RUN
from rejelly_nb.core.runtime.replay import Entry
from rejelly_nb.core.runtime.run_with import OpenRun, RunOptions
from rejelly_nb.core.tasks import cancel_and_wait
from rejelly_nb.errors import AgentExitError
from rejelly_nb.jobs.dask.link import Link, Message, Plan, pack
from rejelly_nb.jobs.row import call_agent

# The job pings all the time. After this long without, it was killed.
SILENCE_SECONDS = 120


def serve(packed_plan: bytes, name: str) -> None:
    """The task that a worker runs for as long as the job lasts."""
    plan = cloudpickle.loads(packed_plan)
    secede()  # it mostly waits, so it leaves its place to other tasks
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


class _Row(Account):
    """Stands in for the job: it is the row's outermost account, and its source of replies."""

    serves_tools = True

    def __init__(self, plan: Plan, link: Link, order: Message, rows: dict[int, "_Row"]) -> None:
        super().__init__("this row", None, Cap(calls=sys.maxsize))
        self._link, self._number = link, order.row
        self._stored: dict[str, Entry] = {}
        self._tickets = count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self.task = asyncio.create_task(self._run(plan, order))
        self.task.add_done_callback(lambda _: rows.pop(order.row)._report())

    def receive(self, message: Message) -> None:
        if message.kind == "cancel":
            self.task.cancel()
            return
        ticket, answer = message.open()
        if (asked := self._asked.get(ticket)) and not asked.done():
            asked.set_result(answer)

    async def _run(self, plan: Plan, order: Message) -> Any:
        arguments, self._stored, trace = order.open()
        settings = plan.model, plan.registry, plan.providers, plan.scope
        async with (opened := OpenRun(RunOptions(*settings, source=self, account=self))):
            opened.span.merge(trace.attributes)
            # The row's real span is the job's to open, and all below it reports there.
            above = OpenSpan(RUN, opened.span.data)
            above.trace, above.sinks = trace, (self._forward,)
            current_span.set(above)
            try:
                return await call_agent(plan.agent, arguments)
            except SystemExit as stop:  # it would end the loop, with every other row
                raise AgentExitError(f"{plan.agent.id} called sys.exit({stop.code!r}).") from stop

    def _report(self) -> None:
        task = self.task
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        try:
            self._send("done", (None, _portable(error)) if error else (task.result(), None))
        except Exception as failure:
            error = TypeError(f"The answer can't be pickled to leave its worker: {failure}")
            self._send("done", (None, error))

    def _send(self, kind: str, value: Any) -> None:
        self._link.send(kind, self._number, value)

    def _forward(self, event: Event) -> None:
        self._send("event", event.to_dict())

    async def admit(self, claim: Claim) -> None:
        ticket = next(self._tickets)
        claim.holds.append((self, Amount(calls=ticket)))  # brings the ticket back to `release`
        self._asked[ticket] = asked = asyncio.get_running_loop().create_future()
        bounds = claim.least_output, claim.output_tokens
        prices = {bound: claim.price(bound) for bound in bounds}
        self._send("admit", (ticket, claim.model, claim.prompt_tokens, prices))
        if isinstance(answer := await asked, BaseException):
            raise answer
        claim.output_tokens, claim.bounded = answer[0], claim.bounded or answer[1]

    def release(self, amount: Amount) -> None:
        del self._asked[amount.calls]
        self._send("release", amount.calls)

    def get(self, key: str) -> Entry | None:
        if key in self._stored:
            self._send("replay", ("get", key))
        return self._stored.get(key)

    def put(self, key: str, entry: Entry) -> None:
        self._send("replay", ("put", key, entry))

    def discard(self, keys: Iterable[str]) -> None:
        self._send("replay", ("discard", list(keys)))


def _portable(error: BaseException) -> BaseException:
    """Many exceptions can't be unpickled, as their constructors take other arguments."""
    with suppress(Exception):
        if str(cloudpickle.loads(pack(error))) == str(error):
            return error
    return RuntimeError(error_text(error))
