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
from typing import Any, NamedTuple

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from yarl import URL

from rejelly_nb.core.forks import after_fork, set_aside
from rejelly_nb.core.values.environment import raw_environment
from rejelly_nb.core.values.json import parse_json
from rejelly_nb.errors import ServerUnreachableError
from rejelly_nb.models.http.errors import PROXY_ADVICE, BrokenConnection, ServerFault
from rejelly_nb.models.http.proxies import proxy_for

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 5
_MAX_CONNECTIONS = 1_000
_MAX_ERROR_BYTES = 2**16
_MAX_JSON_BYTES = 2**20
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
_ADDED_CERTIFICATES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_NETWORK_VARIABLES = (
    *_PROXY_VARIABLES,
    *map(str.upper, _PROXY_VARIABLES),
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    *_ADDED_CERTIFICATES,
)

# The environment as it was last seen, and its values of `_NETWORK_VARIABLES`.
_network: tuple[object, tuple[str | None, ...]] = None, ()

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


def route_to(url: str) -> _Route:
    global _network
    if (environment := raw_environment()) is not _network[0]:
        _network = environment, tuple(map(os.environ.get, _NETWORK_VARIABLES))
    return _route(url, _network[1])


@lru_cache(maxsize=256)
def _route(url: str, environment: tuple[str | None, ...]) -> _Route:
    """The proxy and certificates for a URL. `environment` only serves as part of the cache key."""
    proxy = proxy_for(url)
    encrypted = any(each.lower().startswith("https:") for each in (url, proxy or ""))
    certificates = _certificates(environment) if encrypted else True
    return _Route(URL(url), _checked_proxy(proxy) if proxy else None, certificates)


def _checked_proxy(proxy: str) -> URL:
    with suppress(ValueError):
        if (url := URL(proxy)).scheme in ("http", "https") and url.host:
            return url
    raise ServerUnreachableError(
        f"The proxy in the environment, {_LOGIN_IN_URL.sub('//', proxy)!r:.80}, is not the URL of "
        "an HTTP proxy, and no other kind is supported. Set HTTPS_PROXY to one, as in "
        "'http://proxy:3128', or add the server's host to NO_PROXY."
    )


@lru_cache(maxsize=1)
def _certificates(environment: tuple[str | None, ...]) -> SSLContext:
    """Those of SSL_CERT_FILE or SSL_CERT_DIR, or else the system's, and any that are added."""
    variable = "SSL_CERT_FILE"
    try:
        context: SSLContext = import_module("httpx2").create_ssl_context()
        for variable in _ADDED_CERTIFICATES:
            if path := os.environ.get(variable):
                context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
    except OSError as error:
        raise ServerUnreachableError(
            f"{variable} is {os.environ.get(variable)!r:.200}, where no certificates can be read "
            f"({error}). Set it to a PEM file, or unset it."
        ) from None
    return context


class _WatchedBody(aiohttp.BytesPayload):
    """Tells a proxy that failed to open a tunnel from a server that failed after our request."""

    was_sent = False

    async def write_with_length(self, writer: AbstractStreamWriter, length: int | None) -> None:
        self.was_sent = True
        await super().write_with_length(writer, length)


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

    async def read_for(self, seconds: float, limit: int) -> bytes:
        """What arrives in this time. If the connection breaks, the next `read` will say so."""
        body = bytearray()
        with suppress(*_NETWORK_ERRORS):  # a TimeoutError is one
            async with asyncio.timeout(seconds):
                while len(body) < limit and (block := await self._response.content.readany()):
                    body += block
        return bytes(body)

    async def read_all(self, limit: int) -> bytes:
        body = bytearray()
        while len(body) < limit and (block := await self.read()):
            body += block
        return bytes(body)

    def close(self) -> None:
        self._response.release()


async def post(
    url: str, headers: Mapping[str, str], body: bytes | None, timeout: float
) -> Response:
    """Send a request, as a GET if it has no body. A status other than success is raised."""
    route = route_to(url)
    session, short_timeout = await _session(), min(timeout, _CONNECT_SECONDS)
    watched = _WatchedBody(body) if route.proxy and body else None
    try:
        raw = await session.request(
            "GET" if body is None else "POST",
            route.url,
            headers={**_HEADERS, **headers},
            data=watched or body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=short_timeout, sock_read=timeout),
            proxy=route.proxy,
            ssl=route.certificates,
        )
    except _NETWORK_ERRORS as error:
        raise _failed(error, proxy_failed=bool(watched and not watched.was_sent)) from None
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


async def fetch_json(
    url: str, headers: Mapping[str, str], body: bytes | None, timeout: float
) -> Any:
    """The whole of a short JSON reply."""
    response = await post(url, headers, body, timeout)
    try:
        return parse_json(await response.read_all(_MAX_JSON_BYTES))
    finally:
        response.close()


def _parse_error_body(body: bytes, response: aiohttp.ClientResponse) -> object:
    with suppress(ValueError, RecursionError):
        return parse_json(body)
    is_page = "html" in response.headers.get("content-type", "")
    return (response.reason or "") if is_page or not body else body.decode(errors="replace")


def _failed(error: Exception, proxy_failed: bool) -> BrokenConnection:
    """The failure of a request that got no response."""
    broken = _broken(error)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        advice = "To trust the authority behind its certificate, set SSL_CERT_FILE to its PEM file."
        return BrokenConnection(str(error.certificate_error), sent=False, advice=advice)
    return (
        BrokenConnection(broken.reason, sent=False, advice=PROXY_ADVICE) if proxy_failed else broken
    )


def _broken(error: Exception) -> BrokenConnection:
    return BrokenConnection(
        _LOGIN_IN_URL.sub("//", str(error)) or type(error).__name__,
        sent=not isinstance(error, _NEVER_CONNECTED),
        stalled=isinstance(error, aiohttp.SocketTimeoutError),
    )
