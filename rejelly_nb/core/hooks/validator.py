from collections.abc import Awaitable, Callable
from typing import Any

from rejelly_nb.core.middleware import check_function
from rejelly_nb.core.runtime.context import open_draft

Verdict = bool | str | None


def expect_validator(fn: Callable[[Any], Verdict | Awaitable[Verdict]]) -> None:
    """Check the answer once it fits the schema. True or None passes; a string or False retries.

    expect_validator(lambda plan: len(plan.steps) <= 5 or "Use five steps at most.")
    """
    draft = open_draft("expect_validator")
    check_function("A validator", fn)
    draft.validators.append(fn)
