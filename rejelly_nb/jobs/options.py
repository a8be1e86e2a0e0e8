"""The options of `map_agent`, `estimate` and `compare`, and the key that identifies a job."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.budget.account import NO_CAP, Cap
from rejelly_nb.core.llm.adapter import ModelAdapter, ModelLike, model_name
from rejelly_nb.core.runtime.context import current
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.core.runtime.run_with import enclosing_model
from rejelly_nb.core.values.json import digest, dumps
from rejelly_nb.jobs.inputs import Rows

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_CONCURRENCY = 16

BatchChoice = bool | Literal["cancel"]


@dataclass(frozen=True, slots=True)
class JobOptions:
    concurrency: int
    cap: Cap
    client: "Client | None"
    resume: bool | None
    batch: BatchChoice = False

    @classmethod
    def of(
        cls, concurrency: int, budget: float | None, client: "Client | None", resume: bool | None
    ) -> "JobOptions":
        if not isinstance(concurrency, Integral) or concurrency < 1:
            raise ValueError(f"concurrency must be a whole number, 1 or more, not {concurrency!r}.")
        if not isinstance(resume, bool | None):
            raise TypeError(f"resume must be True, False or None, not {resume!r:.60}.")
        if client is not None and not hasattr(client, "scheduler_info"):
            raise TypeError(f"client must be a Dask distributed.Client, not {client!r:.60}.")
        if client is not None and getattr(client.scheduler, "address", "").startswith("inproc:"):
            client = None  # its workers are threads of this process, so Dask would gain nothing
        return cls(
            int(concurrency), NO_CAP if budget is None else Cap.of(usd=budget), client, resume
        )

    def with_batch(self, batch: BatchChoice, reuse: bool) -> "JobOptions":
        if not isinstance(batch, bool) and batch != "cancel":
            raise TypeError(f'batch must be True, False or "cancel", not {batch!r:.60}.')
        if batch and self.client is not None:
            raise ValueError(
                "A batch job runs its rows here, as the provider does the work. Leave out client=."
            )
        if batch and not reuse:
            raise ValueError(
                "A batch job needs the store, to find its batches again after an interrupt. "
                "Leave out reuse=False."
            )
        return replace(self, batch=batch)

    def for_timing(self, agent: Agent[..., Any]) -> "JobOptions":
        """Rows that queue for a model would each count the time of those before them."""
        at_once = getattr(model_of(agent), "requests_at_once", None)
        if at_once is None or self.client is not None:
            return self
        return replace(self, concurrency=min(self.concurrency, at_once))


def with_model(agent: Agent[..., Any], model: ModelLike | None) -> Agent[..., Any]:
    return agent if model is None else agent.fork(model=model)


def model_of(agent: Agent[..., Any]) -> ModelAdapter | None:
    """The agent's model. Resolving it finds a wrong name before anything is spent."""
    if (model := agent.config.model or enclosing_model() or agent.config.default_model) is None:
        return None  # its sub-agents may have models of their own
    outer = current.get()
    return outer.run.resolve(model) if outer else to_adapter(model)


def model_label(agent: Agent[..., Any]) -> str:
    return model_name(model) if (model := model_of(agent)) else ""


def job_family(agent: Agent[..., Any]) -> str:
    """What the jobs of an agent have in common, whatever their rows."""
    return digest(dumps([agent.id, model_label(agent)]))


def job_key(parts: Iterable[tuple[Agent[..., Any], Rows]]) -> str:
    return digest(dumps([[agent.id, model_label(agent), rows.digest()] for agent, rows in parts]))
