"""Detecting a sub-agent call that was never awaited, in a prompt or in a result."""

import re
from collections.abc import Iterable
from typing import Any

from rejelly_nb.core.llm.content import refuse_coroutine, text_of
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.errors import MissingAwaitError

_PRINTED = re.compile(r"<coroutine object (\S+) at 0x")


def check_messages(context: Context, messages: Iterable[Message]) -> None:
    """Refuse a prompt that holds a coroutine's repr, while a sub-agent call is not yet awaited.

    At any other time, such text may just be the user's data.
    """
    if not context.children.unstarted:
        return
    for message in messages:
        if printed := _PRINTED.search(text_of(message["content"])):
            raise MissingAwaitError(
                f"An `await` is missing before {printed[1]}(...): the prompt holds its coroutine."
            )


def check_result(context: Context, result: Any) -> None:
    if context.children.unstarted and isinstance(result, list | tuple | dict):
        for item in result.values() if isinstance(result, dict) else result:
            refuse_coroutine(item)
