"""Saved runs and conversations as regression tests."""

from collections.abc import Mapping
from difflib import unified_diff
from os import PathLike
from typing import Any, TypeVar

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.events.tree import Span
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.core.prompting.snapshot_miss import explain_miss
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.run import AgentCall, Run
from rejelly_nb.core.runtime.run_with import OpenRun, run_with
from rejelly_nb.core.values.json import same_json
from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.core.values.wording import qualified_name
from rejelly_nb.errors import SnapshotError
from rejelly_nb.render.format import pretty
from rejelly_nb.testing.mock_model import MockModel, forbid_real_models
from rejelly_nb.tracing.calls import abridged, repeat, typed_call
from rejelly_nb.tracing.snapshot import restore_snapshot
from rejelly_nb.tracing.trace_file import read_runs

R = TypeVar("R")


async def assert_replays(
    path: str | PathLike[str], agent: Agent[..., R], /, **arguments: Any
) -> list[R]:
    """Repeat a saved run or conversation offline, and fail if a request or an answer has changed.

    It returns the answer of each turn. `arguments` replace recorded ones.

        chat.save("tests/refund.jsonl")  # once, in the notebook
        await assert_replays("tests/refund.jsonl", support)
    """
    __tracebackhide__ = True
    if not isinstance(agent, Agent):
        raise TypeError(f"assert_replays takes a path and then an agent, not {agent!r:.60}.")
    runs, answers = read_runs(path), []
    for number, run in enumerate(runs, 1):
        where = f"{path}, message {number} of {len(runs)}" if len(runs) > 1 else str(path)
        recorded = _only_call(run, where)
        call = _call(recorded, agent, arguments, where)
        model, snapshot = _model_of(recorded, agent), restore_snapshot(run)
        opened = run_with(model, trace={"name": run.name}, snapshot=snapshot)
        try:
            with forbid_real_models():
                answers.append(await repeat(call, recorded, opened))
        except SnapshotError:
            raise
        except Exception:
            if not _changed_request(opened):
                raise
        change = _changed_request(opened) or _changed_answer(recorded, answers[-1])
        if change := change or _fewer_requests(opened.run, recorded):
            raise AssertionError(f"{where}: {change}\nUndo the change, or record it again.")
    return answers


def _only_call(run: Run, where: str) -> Span:
    calls = run.trace.own("agent")
    if len(calls) != 1:
        raise SnapshotError(
            f"{where} is not one call of an agent. Repeat its code under "
            "`run_with(snapshot=restore_snapshot(load_run(path)))` and `forbid_real_models()`."
        )
    if calls[0].status != "ok":
        raise SnapshotError(f"{where} has no answer, as it failed or was stopped. Record it again.")
    if "arguments" not in calls[0].data:
        raise SnapshotError(f"{where} has no text. Record it again with Rejelly.keep_text on.")
    return calls[0]


def _call(
    recorded: Span, agent: Agent[..., Any], given: Mapping[str, Any], where: str
) -> AgentCall:
    arguments = recorded.data["arguments"]
    if missing := [name for name in abridged(arguments) if name not in given]:
        raise SnapshotError(
            f"{where} does not hold all of the argument `{missing[0]}`. Give it yourself: "
            f"assert_replays(path, {agent.id}, {missing[0]}=…)."
        )
    return typed_call(agent, arguments, given)


def _model_of(recorded: Span, agent: Agent[..., Any]) -> ModelLike | None:
    """The recorded model, where a notebook's `%model` chose it and the test chooses none."""
    context, turns = current.get(), recorded.find("turn")
    if not turns or agent.config.default_model or (context and context.model):
        return None
    provider, name = turns[0].data["provider"], turns[0].data["model"]
    return MockModel(id=name) if provider == "mock" else qualified_name(provider, name)


def _changed_request(opened: OpenRun) -> str | None:
    """Look in the trace, as a mock may have answered the request or the agent hidden its error."""
    for turn in opened.run.trace.find("turn"):
        if not turn.data.get("reused"):
            return explain_miss(opened, turn.id)
    return None


def _fewer_requests(run: Run, recorded: Span) -> str | None:
    now, then = len(run.trace.find("turn")), len(recorded.find("turn"))
    return f"The agent now makes {now} of the {then} recorded requests." if now < then else None


def _changed_answer(recorded: Span, answer: Any) -> str | None:
    then, now = recorded.data.get("value"), scrub(preview(answer))
    if not same_json(then, now):
        sides = pretty(then).splitlines(), pretty(now).splitlines()
        lines = unified_diff(*sides, "recorded", "now", lineterm="")
        return "\n".join(["The answer changed.", *lines])
    return None
