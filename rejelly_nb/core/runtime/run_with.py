"""Opening and closing runs."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any

from rejelly_nb.core.budget.account import NO_CAP, Account, Cap
from rejelly_nb.core.budget.totals import Tally
from rejelly_nb.core.events.bus import EventBus, Subscriber
from rejelly_nb.core.events.spans import OpenSpan, status_of
from rejelly_nb.core.events.types import RUN, RunStart, ValueEnd
from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike
from rejelly_nb.core.runtime.context import Context, current
from rejelly_nb.core.runtime.host import host
from rejelly_nb.core.runtime.model_names import named_model
from rejelly_nb.core.runtime.models import default_model, to_adapter
from rejelly_nb.core.runtime.replay import Replay, SnapshotSource
from rejelly_nb.core.runtime.run import AgentCall, Run, RunOptions, TraceOptions
from rejelly_nb.core.runtime.scope import with_layer
from rejelly_nb.core.runtime.threads import cap_to_join, close_to_threads, open_to_threads
from rejelly_nb.core.tasks import Children
from rejelly_nb.core.values.functions import check_options
from rejelly_nb.core.values.preview import preview
from rejelly_nb.errors import RunNotFoundError

_MOST_COPIED_VALUES = 20_000
_last_run: Run | None = None


def enclosing_account(own_cap: Cap) -> Account | None:
    """The account that a run opened here would book on."""
    if outer := current.get():
        return outer.account
    capped = cap_to_join() if own_cap is NO_CAP else None
    return capped.account if capped else host.defaults().account


def enclosing_model() -> ModelLike | None:
    """The model that an agent without its own would get here."""
    return (current.get() or host.defaults()).model or default_model()


class OpenRun:
    """A run in progress. It is a context manager, for both `with` and `async with`."""

    context: Context  # only while the run is open
    span: OpenSpan[RunStart, ValueEnd]
    depth: int  # how many runs enclose it
    replay: Replay | None
    providers: Mapping[str, Any]
    registry: Mapping[str, ModelLike]
    cell: int | None
    notebook: str | None
    job: str | None = None  # the name of the outermost job around it, and the start of its id
    interactive: bool  # whether it runs in a notebook or a shell
    in_row: bool  # whether it is a job's row, or inside one
    _tags: Mapping[str, Any] | None = None  # the session's attributes, if this run is outermost

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        self.own = Tally()  # booked under the run itself, outside any agent
        # For an outermost run, the latest model of each provider and id that was called in it.
        self.models: dict[tuple[str | None, str | None], ModelAdapter] = {}
        # Its task, if the enclosing context adopted it.
        self.adopted: asyncio.Task[Any] | None = None
        self._calls = 0
        self._root: OpenRun | None = None
        self.outer: OpenRun | None = None
        self._watch: AbstractContextManager[object] | None = None

    @property
    def root(self) -> "OpenRun":
        """The outermost run."""
        return self._root or self

    def __enter__(self) -> Run:
        return self._open(None)

    async def __aenter__(self) -> Run:
        return self._open(asyncio.current_task())

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            await self.context.children.close()
        except asyncio.CancelledError as cancelled:
            error = cancelled
            raise
        finally:
            self.__exit__(kind, error, traceback)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        run = self.run
        # A job that stops early still returns its rows, and marks its span as failed itself.
        run.status = status_of(error) if error else self.span.result.get("status", "ok")
        run.error, run.on_cancel = error, None
        self.context.abandoned = True
        close_to_threads(run.account)
        if self.adopted and (outer := self.context.parent):
            outer.children.tasks.discard(self.adopted)
        # Break the cycles, so that a run's events are freed with the last reference to it.
        run.account.listeners = []
        del self.context
        self.span.result["value"] = preview(run.value)
        self.span.__exit__(kind, error, traceback)
        if kind is not GeneratorExit:
            current.reset(self._token)
        self.adopted = None
        del self._token
        watch, self._watch = self._watch, None
        if watch:
            watch.__exit__(type(error) if error else None, error, traceback)

    def _open(self, task: "asyncio.Task[Any] | None") -> Run:
        global _last_run
        options, outer = self.options, current.get()
        account = options.account or Account(
            "this run", enclosing_account(options.cap), options.cap
        )
        self.run = run = Run(os.urandom(8).hex(), account, options.kind)
        run.options = options
        self.context = self._inherit(outer, task) if outer else self._begin(task)
        self.context.opens_run = True
        self._apply_options()
        self.span = self._make_span(outer)
        if task:
            self.attach(task)
            self.adopted = task if outer and outer.adopt(task) else None
        if not outer:
            if host.session:
                self._watch = host.session.watch(run)
                self._watch.__enter__()
            _last_run = run
        self.span.__enter__()
        self._token = current.set(self.context)
        if account.cap is not NO_CAP:
            open_to_threads(account)
        return run

    def note_call(self, call: AgentCall, task: "asyncio.Task[Any]") -> None:
        """Record that an agent is called directly under this run."""
        self._calls += 1
        if self._calls == 1 and self.interactive and not self.in_row:
            call = call.copied(_MOST_COPIED_VALUES)  # for %replay, as the agent may change them
        self.run.call = call if self._calls == 1 else None
        if self.context.task is None or self.context.task.done():  # a plain `with run_with()`
            self.attach(task)

    def attach(self, task: "asyncio.Task[Any]") -> None:
        """Make this the task that `Run.cancel` stops."""
        self.context.task = task
        self.run.on_cancel = partial(task.get_loop().call_soon_threadsafe, self._cancel, task)

    def _cancel(self, task: "asyncio.Task[Any]") -> None:
        if self.run.status == "running":
            task.cancel()

    def _begin(self, task: "asyncio.Task[Any] | None") -> Context:
        defaults, session = host.defaults(), host.session
        source = session.replay_source() if session else None
        self.depth, self.registry, self.in_row = 0, {}, False
        self.providers, self.cell = defaults.providers, defaults.cell
        self.notebook, self._tags = defaults.notebook, defaults.attributes
        self.interactive = session is not None
        self.replay = Replay(source, 0) if source else None
        account, children = self.run.account, Children()
        return Context(None, self, account, children, task, defaults.model, defaults.scope, "")

    def _inherit(self, outer: Context, task: "asyncio.Task[Any] | None") -> Context:
        outer.check_alive()
        outer.used_hooks = True
        above = self.outer = outer.run
        self._root, self.registry, self.providers = above.root, above.registry, above.providers
        self.cell, self.replay, self.depth = above.cell, above.replay, above.depth + 1
        self.interactive, self.notebook, self.job = above.interactive, above.notebook, above.job
        self.in_row = above.in_row or self.run.kind == "row"
        context = outer.inside("")
        context.run, context.account = self, self.run.account
        context.children, context.task = Children(), task
        return context

    def _apply_options(self) -> None:
        options, context = self.options, self.context
        if options.model is not None:
            context.model = options.model
        if options.scope is not None:
            context.scope = with_layer(context.scope, options.scope)
        if options.providers:
            self.providers = {**self.providers, **options.providers}
        if options.model_registry:
            self.registry = {**self.registry, **options.model_registry}
        if options.source is not None:
            self.replay = Replay(options.source, self.depth)

    def _make_span(self, outer: Context | None) -> OpenSpan[RunStart, ValueEnd]:
        trace, cap = self.options.trace or {}, self.run.account.cap
        data: RunStart = {
            "run_id": self.run.id,
            "name": trace.get("name", "run"),
            "cell": self.cell,
            "depth": self.depth,
            "cap": cap.to_json(),
        }
        if self.options.snapshot and self.options.snapshot["entries"]:
            data["snapshot"] = True
        if self.run.kind == "job":
            self.job = self.job or f"{data['name']} {self.run.id[:8]}"
        span = OpenSpan(RUN, data)
        span.trace.trace_id = trace.get("trace_id", span.trace.trace_id)
        span.trace.parent_span_id = trace.get("parent_span_id", span.trace.parent_span_id)
        if self._tags:
            span.set_attributes(self._tags)
        if "attributes" in trace:
            span.set_attributes(trace["attributes"])
        sinks: list[Subscriber] = [self.run.events.append, *span.sinks]
        if outer and outer.run.run.kind == "job":
            sinks.remove(outer.run.run.events.append)
        if (bus := self.options.event_bus) and bus.emit not in sinks:
            sinks.append(bus.emit)
        span.sinks = tuple(sinks)
        return span

    def resolve(self, model: ModelLike | None) -> ModelAdapter:
        """Turn a registry key, a model string or no choice at all into an adapter."""
        if model is None:
            model = default_model()
        if isinstance(model, str):
            return named_model(model, self.registry)
        return to_adapter(model)


def run_with(
    model: ModelLike | None = None,
    model_registry: Mapping[str, ModelLike] | None = None,
    providers: Mapping[str, Any] | None = None,
    scope: Mapping[str, Any] | None = None,
    budget: float | None = None,
    event_bus: EventBus | None = None,
    trace: TraceOptions | None = None,
    snapshot: Mapping[str, Any] | None = None,
) -> OpenRun:
    """Open a run with these settings. `budget` is a cap in dollars.

    async with run_with(model="local", providers={"db": db}, budget=5) as run:
        await triage(text)
    """
    check_options("trace", trace or (), TraceOptions)
    if not isinstance(model, str | None):
        to_adapter(model)
    cap = NO_CAP if budget is None else Cap.of(usd=budget)
    source = None if snapshot is None else SnapshotSource(snapshot)
    options = RunOptions(model, model_registry, providers, scope, cap, event_bus, trace, source)
    options.snapshot = snapshot
    return OpenRun(options)


def last_run() -> Run:
    """Return the latest outermost run, even if it failed or was interrupted.

    last_run().usage.cost_usd
    """
    if _last_run is None:
        raise RunNotFoundError("Nothing has run yet. Call an agent first.")
    return _last_run
