"""Where `with_limit` keeps count: in this process, or in Redis for several."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from threading import Lock
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

from limits.storage import MemoryStorage, RedisStorage
from limits.strategies import MovingWindowRateLimiter

from rejelly_nb.core.forks import Threads, after_fork
from rejelly_nb.core.values.secrets import register_secret, scrub
from rejelly_nb.errors import MissingExtraError, ModelConfigError

T = TypeVar("T")

LEASE_SECONDS = 60
_REDIS_SECONDS = 5
# A slot expires unless its holder renews it, so the slots of a killed process are freed.
_TAKE_SLOT = b"""
local now, holder, size, lease = redis.call('TIME')[1], ARGV[1], tonumber(ARGV[2]), ARGV[3]
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - lease)
if not redis.call('ZSCORE', KEYS[1], holder) and redis.call('ZCARD', KEYS[1]) >= size then
    return 0
end
redis.call('ZADD', KEYS[1], now, holder)
return redis.call('EXPIRE', KEYS[1], lease)
"""


class Counters(Protocol):
    """`rates` and `take_slot` may block, so they are used inside `run`."""

    rates: MovingWindowRateLimiter

    async def run(self, step: Callable[..., T], *args: Any) -> T: ...

    def take_slot(self, key: str, holder: str, size: int) -> bool:
        """Take one of `size` slots, or renew the one that is held."""

    def free_slot(self, key: str, holder: str) -> None: ...


class _InProcess:
    def __init__(self) -> None:
        self._reset()
        after_fork(self._reset)  # the parent's calls would never free their slots in a child

    def _reset(self) -> None:
        self.rates = MovingWindowRateLimiter(MemoryStorage())
        self._holders: defaultdict[str, set[str]] = defaultdict(set)
        self._lock = Lock()

    async def run(self, step: Callable[..., T], *args: Any) -> T:
        with self._lock:
            return step(*args)

    def take_slot(self, key: str, holder: str, size: int) -> bool:
        if len(holders := self._holders[key]) < size:
            holders.add(holder)
        return holder in holders

    def free_slot(self, key: str, holder: str) -> None:
        self._holders[key].discard(holder)


class _InRedis:
    def __init__(self, url: str) -> None:
        waits = {"socket_timeout": _REDIS_SECONDS, "socket_connect_timeout": _REDIS_SECONDS}
        options: dict[str, Any] = {"key_prefix": "rejelly", **waits}
        storage = RedisStorage(url, **options)
        self.rates, self._address = MovingWindowRateLimiter(storage), url.rpartition("@")[2]
        self._redis: Any = storage.get_connection()
        self._failures = storage.base_exceptions
        self._take_slot = self._redis.register_script(_TAKE_SLOT)
        # A single thread keeps the commands in order, so a slot is never freed before it is taken.
        self._thread = Threads(1, "rejelly-limit")

    async def run(self, step: Callable[..., T], *args: Any) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(step, *args))
        except self._failures as error:
            raise ModelConfigError(
                scrub(f"with_limit can't use Redis at {self._address}: {error} Check `store`.")
            ) from None

    def take_slot(self, key: str, holder: str, size: int) -> bool:
        return bool(self._take_slot([f"rejelly:{key}"], [holder, size, LEASE_SECONDS]))

    def free_slot(self, key: str, holder: str) -> None:
        self._thread.submit(self._redis.zrem, f"rejelly:{key}", holder)


@cache
def open_counters(url: str | None) -> Counters:
    if url is None:
        return _InProcess()
    if not isinstance(url, str) or not url.startswith(("redis://", "rediss://", "redis+unix://")):
        raise ModelConfigError("`store` must be a Redis URL, such as 'redis://localhost:6379'.")
    if find_spec("redis") is None:
        raise MissingExtraError("A limit that is shared through Redis", "redis")
    register_secret(urlsplit(url).password or "")
    return _InRedis(url)
