"""The embedded model: real weights in this process, with no key and no server."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from types import ModuleType
from typing import Any, Final

from rejelly_nb.core.budget.usage import Costs, Usage
from rejelly_nb.core.forks import Threads
from rejelly_nb.core.llm.adapter import ModelAdapter, own_limit
from rejelly_nb.core.llm.events import ModelEvent, Note, Queued
from rejelly_nb.core.llm.messages import Message
from rejelly_nb.core.llm.options import OUTPUT_LIMIT_OPTIONS, StreamOptions
from rejelly_nb.errors import MissingExtraError, ModelConfigError
from rejelly_nb.models.local.prompt import LocalPrompt, make_prompt, read_reply
from rejelly_nb.models.price import Price
from rejelly_nb.models.settings import check

DEFAULT_MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FREE = Price(input=0, output=0)
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)

# One reply at a time: in a batch, rounding would make a reply depend on its neighbours.
_worker = Threads(1, "rejelly-local")


class LocalModel(ModelAdapter):
    """A chat model from Hugging Face, or from a folder, that runs in this process.

    It loads on first use. The default is tiny (272 MB): good for trying things, not for real work.

        model = LocalModel(max_tokens=200)

    With `force_tool`, a prompt that has tools always makes one tool call and then answers. It is on
    for the default model, which can't tell when a tool is needed, and off for others.

    It is free. With a `price`, its tokens are booked at that price, to rehearse caps and estimates.
    """

    provider = "local"
    requests_at_once = 1

    def __init__(
        self,
        repo_or_folder: str | os.PathLike[str] = DEFAULT_MODEL,
        *,
        temperature: float = 0,
        max_tokens: int = 512,
        force_tool: bool | None = None,
        price: Price = _FREE,
        **sampling: float,
    ) -> None:
        if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
            raise MissingExtraError("The embedded model", "local")
        if not isinstance(max_tokens, int) or max_tokens < 1:
            raise ModelConfigError(f"max_tokens must be 1 or more, not {max_tokens!r}.")
        check(isinstance(price, Price), "price", "a Price(input=…, output=…)", price)
        self.id = os.fspath(repo_or_folder)
        self.max_tokens, self.price = max_tokens, price
        self.force_tool = "SmolLM2-135M" in self.id if force_tool is None else force_tool
        self._source = locate(self.id)
        self._sampling = _checked({"temperature": temperature, **sampling})

    def __repr__(self) -> str:
        return f"LocalModel({self.id!r})"

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        return {**self._sampling, "max_tokens": self.max_tokens, "force_tool": self.force_tool}

    def calculate_cost(self, usage: Usage) -> Costs:
        return self.price.cost(usage)

    async def stream(
        self, messages: Sequence[Message], options: StreamOptions
    ) -> AsyncIterator[ModelEvent]:
        prompt = make_prompt(messages, options, self.force_tool)
        generate = partial(self._generate, prompt, self._sampling_for(options))
        yield Note(prompt.notes)
        yield prompt.sent
        yield Queued(True)
        async with aclosing(_relay(generate)) as events:
            async for event in events:
                yield event

    def _sampling_for(self, options: StreamOptions) -> dict[str, Any]:
        given = options.additional_options
        sampling = _checked({key: given[key] for key in given if key not in OUTPUT_LIMIT_OPTIONS})
        limit = own_limit(self, options)
        return {**self._sampling, **sampling, "max_tokens": limit}

    def _generate(
        self, prompt: LocalPrompt, sampling: dict[str, Any], stop: Event
    ) -> Iterator[ModelEvent]:
        if _engine_process() != os.getpid():
            raise ModelConfigError(
                "The embedded model can't run in a process that was forked after it was loaded. "
                'Use map_agent, or start processes with multiprocessing.get_context("spawn").'
            )
        engine = _engine_module().load(self._source, stop)
        yield Queued(False)
        yield from read_reply(engine.generate(prompt, sampling), prompt)


@cache
def _engine_process() -> int:
    """The process that first used the engine. Its threads don't survive a fork."""
    return os.getpid()


@cache
def _engine_module() -> ModuleType:
    """mistral.rs takes these settings only from the environment, so they go before its import."""
    # Threads that spin while they wait make it four times slower when the cores are shared.
    os.environ.setdefault("CANDLE_BARRIER_POOL_SPIN_LIMIT", "0")
    # Silence its start-up log. The variable is removed afterwards, as other Rust programs read it.
    if unset := "RUST_LOG" not in os.environ:
        os.environ["RUST_LOG"] = "off"
    try:
        return import_module("rejelly_nb.models.local.engine")
    finally:
        if unset:
            del os.environ["RUST_LOG"]


def locate(name: str) -> str | Path:
    """A folder's full path, or else the name of a repository."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path.resolve()
    if path.is_absolute() or name.startswith("."):
        raise ModelConfigError(f"There is no folder {name!r} to load a local model from.")
    return name


def _checked(sampling: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in sampling.items():
        if name not in _SAMPLING:
            raise ModelConfigError(
                f"A local model has no setting {name!r}. "
                f"It takes max_tokens, {', '.join(_SAMPLING)}."
            )
        kind, wanted = (int, "a whole number") if name == "top_k" else (int | float, "a number")
        if not isinstance(value, kind) or not value >= 0:
            raise ModelConfigError(f"{name} must be {wanted}, 0 or more, not {value!r:.40}.")
    return dict(sampling)


async def _relay(
    generate: Callable[[Event], Iterator[ModelEvent]],
) -> AsyncGenerator[ModelEvent, None]:
    """Run a blocking generator on the worker. Closing this one stops it at its next event."""
    loop, stop = asyncio.get_running_loop(), Event()
    queue: asyncio.Queue[ModelEvent | None] = asyncio.Queue()

    def pump() -> None:
        for event in generate(stop):
            if stop.is_set():
                return
            loop.call_soon_threadsafe(queue.put_nowait, event)

    # With the caller's context, a kernel shows the download's progress under the caller's cell.
    job = asyncio.wrap_future(_worker.submit(copy_context().run, pump))
    job.add_done_callback(lambda _: queue.put_nowait(None))
    try:
        while event := await queue.get():
            yield event
        job.result()
    finally:
        stop.set()
        job.cancel()
