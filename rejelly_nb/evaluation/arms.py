"""The arms of a comparison: each agent on each model, and how users name one."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.llm.adapter import ModelLike
from rejelly_nb.jobs.inputs import Columns, Rows
from rejelly_nb.jobs.options import model_label, with_model
from rejelly_nb.render.names import short_names

Agents = Agent[..., Any] | Iterable[Agent[..., Any]] | Mapping[str, Agent[..., Any]]
Models = ModelLike | Iterable[ModelLike] | Mapping[str, ModelLike]

Key = tuple[str, str]
"""An arm's label in the table: its agent and its model."""
ArmName = Key | str | None


class Arm(NamedTuple):
    key: Key
    agent: Agent[..., Any]
    rows: Rows


def arms_of(
    agents: Agents, models: Models | None, table: Iterable[Any], columns: Columns | None
) -> list[Arm]:
    arms: dict[Key, Arm] = {}
    named_models = _named(models)
    for agent_name, agent in _named(agents):
        rows = Rows(agent, table, columns)
        forks: dict[str, Agent[..., Any]] = {}
        for model_name, model in named_models:
            resolved = model_label(forked := with_model(agent, model))
            forks[next(n for n in _numbered(model_name or resolved) if n not in forks)] = forked
        names = _numbered(agent_name or agent.id)
        name = next(n for n in names if not any((n, label) in arms for label in forks))
        arms |= {(name, label): Arm((name, label), each, rows) for label, each in forks.items()}
    if not arms:
        raise ValueError("There is nothing to compare: give at least one agent and one model.")
    return list(arms.values())


def _named(given: Any) -> list[tuple[str, Any]]:
    if isinstance(given, Mapping):
        return [(str(name), each) for name, each in given.items()]
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [("", each) for each in (given if several else [given])]


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in count(2))


def find_arm(keys: Sequence[Key], wanted: ArmName) -> int:
    """The place of the arm that has this label, or is the only one of this agent or model."""
    if not isinstance(wanted, tuple | str | None):
        raise TypeError(f"Name the arm as the table does, as in {keys[-1]!r}, not {wanted!r:.60}.")
    names = zip(keys, short_names(keys), strict=True)
    found = [n for n, (key, short) in enumerate(names) if wanted in (None, key, short, *key)]
    if len(found) == 1:
        return found[0]
    problem = f"Several arms fit {wanted!r:.60}" if found else f"There is no arm {wanted!r:.60}"
    choices = ", ".join(repr(keys[place]) for place in found or range(len(keys)))
    raise ValueError(f"{problem if wanted else 'There are several arms'}. Name one of: {choices}.")
