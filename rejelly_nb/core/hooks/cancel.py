import asyncio
from contextlib import suppress
from typing import NoReturn

from rejelly_nb.core.runtime.context import current, in_run


def is_cancelled() -> bool:
    """Whether this code should stop: its run was cancelled, or its tool call was given up on.

    It works in a sync tool's thread, which can't be stopped from outside.

        for page in pages:
            if is_cancelled():
                break
    """
    if (context := current.get()) is None:
        return False
    if context.has_ended() or context.is_cancelled():
        return True
    # A script's interrupt and a timeout cancel a task, which blocking code would not notice.
    tasks = []
    while context:
        tasks.append(context.task)
        context = context.parent
    with suppress(RuntimeError):  # a thread has no task
        tasks.append(asyncio.current_task())
    return any(task.cancelling() for task in tasks if task)


def cancel_run() -> NoReturn:
    """Stop the run that this code is in, and raise `CancelledError`. In a job, that is the row.

    if balance < 0:
        cancel_run()
    """
    in_run("cancel_run").run.run.cancel()
    raise asyncio.CancelledError
