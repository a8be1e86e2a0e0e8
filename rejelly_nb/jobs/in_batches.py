"""Refusing a job that would pay again for rows that are waiting in a batch."""

from collections.abc import Iterable
from typing import Any

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.errors import BatchError
from rejelly_nb.jobs.options import model_label
from rejelly_nb.store.batches import batches_out, rows_out
from rejelly_nb.store.journal import Journal


def refuse_if_in_a_batch(journal: Journal, agent: Agent[..., Any], salts: Iterable[str]) -> None:
    """Call this before the agent runs, with no `batch=`, on the rows that have these salts."""
    file = journal.store.file
    if file.fault or not (batches := batches_out(file)):  # it may be stuck in an older format
        return
    wanted, model = set(salts), model_label(agent)
    for batch in batches:
        shared = {
            salt
            for salt, origin in rows_out(file, batch, wanted)
            if batch.job == journal.job or _would_ask_again(agent, origin, batch.model == model)
        }
        if shared:
            raise BatchError(
                f"{batch.name} has {len(shared):,} of these rows in a batch, so they would be paid "
                'for twice. Run that job with batch=True to pick it up, or with batch="cancel". '
                "To pay for them again, as after an edit of the prompt, pass reuse=False here."
            )


def _would_ask_again(agent: Agent[..., Any], origin: dict[str, Any], is_same_model: bool) -> bool:
    """A sub-agent may have a model of its own, whichever model the job is given."""
    if origin["agent"] == agent.id:
        return is_same_model
    return f"/{agent.id}/" in f"/{origin['path']}"
