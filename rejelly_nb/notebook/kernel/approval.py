"""Asking for approval at the keyboard, where no click can reach the kernel."""

import asyncio
import contextvars
import ctypes
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from IPython.core.error import StdinNotImplementedError
from prompt_toolkit import PromptSession

from rejelly_nb.core.values.preview import preview
from rejelly_nb.core.values.secrets import scrub
from rejelly_nb.render.format import printable

_POLL_SECONDS = 0.05
_keyboard = threading.Lock()


def show_arguments(arguments: Mapping[str, Any]) -> str:
    return json.dumps(scrub(preview(arguments)), ensure_ascii=False, indent=2)


async def ask_at_keyboard(name: str, arguments: Mapping[str, Any], in_kernel: bool) -> bool:
    """Ask one question at a time. Other runs go on meanwhile."""
    question = printable(f"Run {name} with {show_arguments(arguments)}? [y/N] ")
    while not _keyboard.acquire(blocking=False):  # askers may be on several loops
        await asyncio.sleep(_POLL_SECONDS)
    try:
        typed = await (_in_thread(question) if in_kernel else _in_terminal(question))
    except (EOFError, StdinNotImplementedError):
        return False
    finally:
        _keyboard.release()
    return typed.strip().lower() in ("y", "yes")


async def _in_terminal(question: str) -> str:
    session: PromptSession[str] = PromptSession(interrupt_exception=asyncio.CancelledError)
    return await session.prompt_async(question, handle_sigint=False)


async def _in_thread(question: str) -> str:
    typed: Future[str] = Future()

    def read() -> None:
        with suppress(KeyboardInterrupt):
            try:
                typed.set_result(input(question))
            except Exception as error:
                typed.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True)
    try:
        thread.start()
        # Polling keeps the loop awake. An interrupt that came just as it fell asleep would wait.
        while not typed.done():
            await asyncio.sleep(_POLL_SECONDS)
        return typed.result()
    finally:
        if not typed.done():  # stop the thread, or it would consume the answer to the next input()
            interrupt = ctypes.py_object(KeyboardInterrupt)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), interrupt)
