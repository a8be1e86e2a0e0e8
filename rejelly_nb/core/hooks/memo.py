import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

from rejelly_nb.core.middleware import check_function, settle
from rejelly_nb.core.runtime.context import in_agent
from rejelly_nb.core.values.json import copy_json, same_json

T = TypeVar("T")


@dataclass(slots=True)
class _Memo:
    deps: Any = None
    value: Any = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@overload
async def equip_memo(
    key: str, factory: Callable[[], Awaitable[T]], deps: Sequence[Any] = ()
) -> T: ...
@overload
async def equip_memo(key: str, factory: Callable[[], T], deps: Sequence[Any] = ()) -> T: ...
async def equip_memo(key: str, factory: Callable[[], Any], deps: Sequence[Any] = ()) -> Any:
    """Compute a JSON value once, and again only when `deps` differ by deep value.

    profile = await equip_memo("profile", lambda: fetch(user_id), [user_id])
    """
    _, invocation = in_agent("equip_memo")
    check_function("The factory of equip_memo", factory)
    wanted = [copy_json(deps, f"deps of memo[{key!r}]")]
    memo = invocation.memos.setdefault(key, _Memo())
    async with memo.lock:
        if not same_json(memo.deps, wanted):
            memo.value = copy_json(await settle(factory()), f"memo[{key!r}]")
            memo.deps = wanted
        return copy_json(memo.value)
