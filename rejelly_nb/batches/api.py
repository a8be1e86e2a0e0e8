"""What the providers' batch APIs have in common, and calling one safely through its SDK."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, ClassVar, Literal, NamedTuple

from rejelly_nb.errors import MissingExtraError
from rejelly_nb.models.http.client import route_to
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.remote.batched import BatchedModel
from rejelly_nb.store.batches import StoredBatch

_PLAIN_HEADERS = ("host", "accept", "accept-encoding", "user-agent", "transfer-encoding")

Ending = Literal["answered", "failed", "expired", "cancelled", "unsent", "lost"]


class Result(NamedTuple):
    """How a request ended. `body` is the reply or the error. One that is lost may be billed."""

    ending: Ending
    body: Any = None
    status: int | None = None


class Status(NamedTuple):
    """A batch as its provider reports it.

    Once it has ended, `rest` is the result of each request that `sources` have no line for.
    """

    id: str
    state: str
    created_at: float
    size: int
    answered: int
    rest: Result | None
    sources: Sequence[str] = ()
    file: str | None = None


class BatchApi(ABC):
    """One server's batches. Its calls raise the SDK's errors, which `faults` makes ours."""

    SDK: ClassVar[str]
    MOST_REQUESTS: ClassVar[int]
    MOST_BYTES: ClassVar[int]

    def __init__(self, model: BatchedModel) -> None:
        self.model, self._headers = model, model.headers()
        self._sdk, route = self.load_sdk(), route_to(model.endpoint.url)
        self._http = self._sdk.DefaultAsyncHttpxClient(
            follow_redirects=False,
            trust_env=False,
            proxy=route.proxy and str(route.proxy),
            verify=route.certificates,
            event_hooks={"request": [self._sign]},
        )
        # The SDK must not retry: a second attempt at making a batch could make a second batch.
        self._options = {
            "api_key": "unused",
            "max_retries": 0,
            "timeout": model.timeout,
            "http_client": self._http,
        }

    @classmethod
    def load_sdk(cls) -> ModuleType:
        try:
            return import_module(cls.SDK)
        except ImportError:
            raise MissingExtraError("batch=True", "batch") from None

    async def _sign(self, request: Any) -> None:
        """Send the model's own headers, and none that the SDK found in the environment."""
        for name in list(request.headers):
            if name not in _PLAIN_HEADERS and not name.startswith("content-"):
                del request.headers[name]
        request.headers.update(self._headers)
        if query := self.model.endpoint.query[1:].encode():
            both = b"&".join(filter(None, [query, request.url.query]))
            request.url = request.url.copy_with(query=both)

    @contextmanager
    def faults(self) -> Iterator[None]:
        sdk = self._sdk
        try:
            yield
        except sdk.APIStatusError as error:
            said = error.body or error.message
            raise ServerFault(said, error.status_code, error.response.headers) from None
        except sdk.APIConnectionError as error:
            cause = type(error.__cause__).__name__
            reason = str(error.__cause__ or "") or cause
            raise BrokenConnection(reason, sent=not cause.startswith("Connect")) from None
        except (AttributeError, TypeError, ValueError, LookupError) as error:
            raise ServerFault(f"unreadable: {error}", 502) from None  # as from a proxy's own page

    async def close(self) -> None:
        await self._http.aclose()

    @abstractmethod
    def line(self, custom_id: str, api: str, body: dict[str, Any]) -> bytes: ...

    @abstractmethod
    def result_in(self, line: dict[str, Any]) -> Result: ...

    async def upload(self, batch: StoredBatch, lines: Sequence[bytes]) -> str | None:
        """Put the requests in a file, if the API wants one. This costs nothing."""
        return None

    @abstractmethod
    async def create(self, batch: StoredBatch, lines: Sequence[bytes]) -> Status: ...

    @abstractmethod
    async def retrieve(self, id: str) -> Status: ...

    @abstractmethod
    def newest_first(self) -> AsyncIterator[Status]: ...

    @abstractmethod
    async def cancel(self, id: str) -> None: ...

    @abstractmethod
    async def download(self, source: str) -> bytes: ...
