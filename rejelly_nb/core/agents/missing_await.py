"""Catching a sub-agent's call that was never awaited, before it passes for a result."""

import re
from collections.abc import Iterable
from typing import Any

from rejelly_nb.core.llm.content import refuse_coroutine, text_of
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.runtime.context import Context
from rejelly_nb.errors import MissingAwaitError

_PRINTED = re.compile(r"<coroutine object (\S+) at 0x")


def check_messages(context: Context, messages: Iterable[Message]) -> None:
    """A printed coroutine may be data, so it is refused only while a call is yet to be awaited."""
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
