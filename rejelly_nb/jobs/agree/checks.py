"""Refusing what `agree=` can't do, before anything is spent or loaded."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from numbers import Real
from typing import Any

from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.errors import MissingExtraError
from rejelly_nb.jobs.agree.labels import Labels
from rejelly_nb.jobs.job import Job


def agreeing_job(agent: Agent[..., Any], agree: object) -> Callable[..., Job]:
    """What to call in place of `Job`."""
    if isinstance(agree, bool) or not isinstance(agree, Real) or not 0 < float(agree) <= 1:
        raise ValueError(
            "agree is the share of rows that must get the agent's own answer, above 0 and at most "
            f"1, as in agree=0.95. It was given {agree!r:.60}."
        )
    labels = Labels(agent)
    if not (find_spec("sklearn") and find_spec("onnxruntime")):
        raise MissingExtraError("map_agent(agree=…)", "agree")
    job = import_module("rejelly_nb.jobs.agree.job").AgreeingJob
    return partial(job, agree=float(agree), labels=labels)
