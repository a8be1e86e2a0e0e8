"""A small HTTP client on aiohttp, which posts bytes and reads the response in blocks."""

import asyncio
import atexit
import os
import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from ssl import SSLContext
from typing import NamedTuple

import aiohttp
from yarl import URL

from rejelly_nb.core.forks import after_fork, set_aside
from rejelly_nb.core.values.json import parse_json
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.http.errors import BrokenConnection, ServerFault
from rejelly_nb.models.http.proxies import proxy_for

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 5
_MAX_CONNECTIONS = 1_000
_MAX_ERROR_BYTES = 2**16
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
)
_LOGIN_IN_URL = re.compile(r"//[^/\s]*@")  # some errors quote the proxy's URL, with its password
_HEADERS = {
    "content-type": "application/json",
    "accept-encoding": "identity",
    "user-agent": "rejelly_nb",
}
_PROXY_VARIABLES = ("https_proxy", "http_proxy", "all_proxy", "no_proxy")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.upper, _PROXY_VARIABLES),
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)

# One session serves every model on an event loop. With it is the generator that will close it.
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, AsyncGenerator[None]]] = {}


async def _session() -> aiohttp.ClientSession:
    if (loop := asyncio.get_running_loop()) not in _sessions:
        for closed in [other for other in list(_sessions) if other.is_closed()]:
            _sessions.pop(closed, None)
        connector = aiohttp.TCPConnector(limit=_MAX_CONNECTIONS, keepalive_timeout=_IDLE_SECONDS)
        # Not `trust_env`, which would also send the passwords in ~/.netrc.
        session = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
        _sessions[loop] = session, _close_with_loop(loop, session)
        await anext(_sessions[loop][1])
    return _sessions[loop][0]


async def _close_with_loop(
    loop: asyncio.AbstractEventLoop, session: aiohttp.ClientSession
) -> AsyncGenerator[None]:
    """asyncio has no hook for a loop's shutdown, but it does close the loop's open generators."""
    try:
        yield
    finally:
        _sessions.pop(loop, None)
        await session.close()


@after_fork
def _leave_the_parents_sessions() -> None:
    set_aside(_sessions.copy())
    _sessions.clear()


@atexit.register
def _close_idle_sessions() -> None:
    """Close the sessions of event loops that were never shut down, such as a kernel's."""
    for loop, (_, closer) in list(_sessions.items()):
        if not loop.is_closed() and not loop.is_running():
            loop.run_until_complete(closer.aclose())


class _Route(NamedTuple):
    url: URL
    proxy: URL | None
    certificates: SSLContext | bool


@lru_cache(maxsize=256)
def _route(url: str, environment: tuple[str | None, ...]) -> _Route:
    """The proxy and certificates for a URL. `environment` only serves as part of the cache key."""
    proxy = proxy_for(url)
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        raise ModelConfigError(
            f"The proxy in the environment is a {proxy.partition(':')[0]} proxy, and only HTTP "
            "proxies are supported. Set HTTPS_PROXY to one, or add the server's host to NO_PROXY."
        )
    encrypted = any(each.lower().startswith("https:") for each in (url, proxy or ""))
    certificates = _certificates(environment) if encrypted else True
    return _Route(URL(url), URL(proxy) if proxy else None, certificates)


@lru_cache(maxsize=1)
def _certificates(environment: tuple[str | None, ...]) -> SSLContext:
    """Load the certificates of SSL_CERT_FILE or SSL_CERT_DIR, or else the operating system's."""
    context: SSLContext = import_module("httpx2").create_ssl_context()
    return context


class Response:
    """An HTTP response. If it is read to its end, its connection can be reused."""

    __slots__ = ("_response", "content_type", "status")

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response, self.status = response, response.status
        self.content_type = response.headers.get("content-type", "")

    @property
    def has_ended(self) -> bool:
        """Whether all of it has arrived, so that its connection is free again."""
        return self._response.content.is_eof()

    async def read(self) -> bytes:
        """The next block, or nothing at the end."""
        try:
            return await self._response.content.readany()
        except _NETWORK_ERRORS as error:
            raise _broken(error) from None

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (block := await self.read()):
            body += block
        return bytes(body)

    def close(self) -> None:
        self._response.release()


async def post(url: str, headers: Mapping[str, str], body: bytes, timeout: float) -> Response:
    route = _route(url, tuple(map(os.environ.get, _NETWORK_VARIABLES)))
    session, short_timeout = await _session(), min(timeout, _CONNECT_SECONDS)
    try:
        raw = await session.post(
            route.url,
            headers={**_HEADERS, **headers},
            data=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=short_timeout, sock_read=timeout),
            proxy=route.proxy,
            ssl=route.certificates,
        )
    except _NETWORK_ERRORS as error:
        raise _broken(error) from None
    response = Response(raw)
    if 200 <= raw.status < 300:
        return response
    error_body = b""
    try:
        with suppress(BrokenConnection, TimeoutError):
            async with asyncio.timeout(short_timeout):
                error_body = await response.read_all(_MAX_ERROR_BYTES)
    finally:
        response.close()
    raise ServerFault(_parse_error_body(error_body, raw), raw.status, raw.headers)


def _parse_error_body(body: bytes, response: aiohttp.ClientResponse) -> object:
    with suppress(ValueError, RecursionError):
        return parse_json(body)
    is_page = "html" in response.headers.get("content-type", "")
    return (response.reason or "") if is_page or not body else body.decode(errors="replace")


def _broken(error: Exception) -> BrokenConnection:
    return BrokenConnection(
        _LOGIN_IN_URL.sub("//", str(error)) or type(error).__name__,
        sent=not isinstance(error, _NEVER_CONNECTED),
        stalled=isinstance(error, aiohttp.SocketTimeoutError),
    )
