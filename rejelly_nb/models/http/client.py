"""HTTP, through the `openai` SDK: ready bytes go out, and raw blocks come back."""

import asyncio
import atexit
import os
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import lru_cache

import aiohttp
import httpx2
import openai

from rejelly_nb.core.llm.events import close_stream
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.openai.reader import parse_json

_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES = 2**16
_TRANSPORT_ERRORS = (httpx2.RequestError, aiohttp.ClientError, OSError)
_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "rejelly_nb",
}
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "no_proxy")
_NETWORK_VARIABLES = (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES), "SSL_CERT_FILE")

# A client serves every model, but only on one event loop, and reads the environment only once.
_Home = tuple[asyncio.AbstractEventLoop, tuple[str | None, ...]]
_clients: dict[_Home, tuple[httpx2.AsyncClient, AsyncGenerator[None]]] = {}


async def _client() -> httpx2.AsyncClient:
    home = asyncio.get_running_loop(), tuple(map(os.environ.get, _NETWORK_VARIABLES))
    if home not in _clients:
        for abandoned in [other for other in list(_clients) if other[0].is_closed()]:
            _clients.pop(abandoned, None)
        # Not AsyncOpenAI, which sends OpenAI's project and custom headers to any URL.
        client = openai.DefaultAioHttpClient(follow_redirects=False)
        _clients[home] = client, _lifetime(home, client)
        await anext(_clients[home][1])
    return _clients[home][0]


async def _lifetime(home: _Home, client: httpx2.AsyncClient) -> AsyncGenerator[None]:
    """A loop closes its open generators as it shuts down: asyncio's only hook for that."""
    try:
        yield
    finally:
        _clients.pop(home, None)
        await client.aclose()


@atexit.register
def _close_idle_clients() -> None:
    """For loops that are left without being shut down, as a kernel's is."""
    for (loop, _), (_, lifetime) in list(_clients.items()):
        if not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(lifetime.aclose())


_parse_url = lru_cache(maxsize=256)(httpx2.URL)


class Response:
    """An accepted request. Reading it to its end keeps the connection for the next."""

    __slots__ = ("_blocks", "_response", "content_type", "status")

    def __init__(self, response: httpx2.Response) -> None:
        self._response, self.status = response, response.status_code
        self.content_type: str = response.headers.get("content-type", "")
        self._blocks = response.aiter_bytes()

    async def read(self) -> bytes:
        """The next block, or nothing at the end."""
        try:
            return await anext(self._blocks, b"")
        except _TRANSPORT_ERRORS as error:
            raise _broken(error) from None

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (block := await self.read()):
            body += block
        return bytes(body)

    async def close(self) -> None:
        await close_stream(self._blocks)
        await self._response.aclose()


async def post(url: str, headers: Mapping[str, str], body: bytes, timeout: float) -> Response:
    client = await _client()
    waits = {"connect": min(timeout, _CONNECT_SECONDS), "read": timeout}
    request = httpx2.Request(
        "POST",
        _parse_url(url),
        headers={**_HEADERS, **headers},
        stream=httpx2.ByteStream(body),  # `content=` would work out headers that aiohttp sets
        extensions={"timeout": waits},
    )
    request.read()
    try:
        raw = await client.send(request, stream=True)
    except _TRANSPORT_ERRORS as error:
        raise _broken(error) from None
    response = Response(raw)
    if raw.is_success:
        return response
    complaint = b""
    try:
        with suppress(BrokenConnection, TimeoutError):
            async with asyncio.timeout(waits["connect"]):
                complaint = await response.read_all(_MAX_ERROR_BYTES)
    finally:
        await response.close()
    raise ServerFault(_read_complaint(complaint, raw), raw.status_code, raw.headers)


def _read_complaint(body: bytes, response: httpx2.Response) -> object:
    with suppress(ValueError, RecursionError):
        return parse_json(body)
    is_page = "html" in response.headers.get("content-type", "")
    return response.reason_phrase if is_page or not body else body.decode(errors="replace")


def _broken(error: Exception) -> BrokenConnection:
    # The transport maps most of aiohttp's errors to a timeout, so its cause says more.
    cause = error.__cause__ or error
    return BrokenConnection(
        str(cause) or type(cause).__name__,
        sent=not isinstance(cause, _NEVER_CONNECTED),
        stalled=isinstance(cause, aiohttp.SocketTimeoutError),
    )
