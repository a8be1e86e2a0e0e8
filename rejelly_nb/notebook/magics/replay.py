"""`%replay`: a run's call again, on today's code, with its recorded replies."""

from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.runtime.replay import SnapshotSource
from rejelly_nb.core.runtime.run import AgentCall, Run, RunOptions
from rejelly_nb.core.runtime.run_with import OpenRun
from rejelly_nb.core.values.json import dumps
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.errors import SnapshotError
from rejelly_nb.tracing.calls import abridged, repeat, typed_call
from rejelly_nb.tracing.snapshot import restore_snapshot


async def replay_run(run: Run, before: str | None, namespace: dict[str, Any]) -> Any:
    call = _current_call(run, namespace)
    snapshot = restore_snapshot(run, before and _span_id(run, before), "before")
    options = run.options or RunOptions(trace={"name": run.name})
    options = replace(options, source=SnapshotSource(snapshot), snapshot=snapshot)
    return await repeat(call, next(iter(run.trace.own("agent")), None), OpenRun(options))


def _span_id(run: Run, wanted: str) -> str:
    spans = list(run.trace.walk())
    for span in spans:
        if wanted in (span.id, span.name, span.name.replace(" ", "")):
            return span.id
    shown = ("agent", "generation", "turn", "tool:call")
    names = list(dict.fromkeys(span.name for span in spans if span.kind in shown))
    raise UsageError(
        f"%replay: the run has no span {wanted!r}. Give a span's id, or a name: "
        f"{', '.join(map(repr, names[:12]))}."
    )


def _current_call(run: Run, namespace: dict[str, Any]) -> AgentCall:
    if run.call and isinstance(run.call.agent, Agent):
        _check_unchanged(run, run.call.agent, run.call)
        return run.call.copied()._replace(agent=current_version(run.call.agent, namespace))
    calls = run.trace.own("agent")
    if len(calls) != 1:
        raise UsageError(
            "%replay repeats one agent call, and this run is not one. Repeat its code under "
            "`async with run_with(snapshot=restore_snapshot(run)):`, or run a job's cell again."
        )
    name, arguments = calls[0].name, calls[0].data.get("arguments")
    if not isinstance(agent := namespace.get(name), Agent):
        raise UsageError(f"%replay: there is no agent {name}. Run the cell that defines it first.")
    if arguments is None or abridged(arguments):
        raise UsageError(
            f"%replay: the stored trace does not hold the whole arguments of {name}. Call it under "
            "`async with run_with(snapshot=restore_snapshot(run)):` yourself."
        )
    try:
        return typed_call(agent, arguments, {})
    except SnapshotError as error:
        raise UsageError(f"%replay: {error}") from None


def _check_unchanged(run: Run, agent: Agent[..., Any], call: AgentCall) -> None:
    """A run copies only plain data, up to a limit, so other arguments may have changed since."""
    bound = agent.signature.bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    for span in run.trace.own("agent")[:1]:
        then, now = scrub(span.data["arguments"]), scrub(preview(bound.arguments))
        if changed := [name for name in then if dumps(then[name]) != dumps(now.get(name))]:
            raise UsageError(
                f"%replay: `{changed[0]}` has changed since the run, and was too large or unusual "
                f"to copy. Call {agent.id} with its earlier value, under "
                "`async with run_with(snapshot=restore_snapshot(run)):`."
            )


def current_version(then: Agent[..., Any], namespace: dict[str, Any]) -> Agent[..., Any]:
    """The notebook's current agent of that name. A fork keeps its options but gets the new code."""
    now = namespace.get(then.id)
    if not isinstance(now, Agent):
        return then
    return Agent(now.handler, then.config) if then.is_copy else now
