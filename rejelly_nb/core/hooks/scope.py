from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, overload

from pydantic import ValidationError

from rejelly_nb.core.llm.answer import answer_type, describe_faults
from rejelly_nb.core.runtime.context import in_run
from rejelly_nb.core.runtime.scope import with_layer
from rejelly_nb.core.values.json import copy_json, dumps
from rejelly_nb.errors import ExpectScopeError

T = TypeVar("T")


def equip_scope(mapping: Mapping[str, Any] | None = None, /, **values: Any) -> None:
    """Hand JSON values to this agent and all that it calls, until the generation ends.

    equip_scope(company="Acme", draft=UNSET)
    """
    context = in_run("equip_scope")
    layered = context.scope if mapping is None else with_layer(context.scope, mapping)
    context.scope = with_layer(layered, values) if values else layered


class Scope(Mapping[str, Any]):
    """A read-only scope. Each value is copied as it is read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise _MissingKeyError(f"The scope has no {key!r}. {_how_to_set(self._values)}")
        return copy_json(self._values[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


class _MissingKeyError(ExpectScopeError, KeyError):
    __str__ = Exception.__str__


def _how_to_set(scope: Mapping[str, Any]) -> str:
    has = f"It has: {', '.join(scope)}." if scope else "It is empty."
    return f"{has} Set values with %equip_scope, or with equip_scope(...) in a parent."


@overload
def expect_scope() -> Mapping[str, Any]: ...
@overload
def expect_scope(schema: type[T]) -> T: ...
def expect_scope(schema: Any = None) -> Any:
    """Read the scope: as a read-only mapping, or validated as a type that ignores other keys.

    company = expect_scope()["company"]
    """
    scope = in_run("expect_scope").scope
    if schema is None:
        return Scope(scope)
    if isinstance(schema, str):
        raise ExpectScopeError(
            f"expect_scope takes a type. For one key: expect_scope()[{schema!r}]."
        )
    try:
        return answer_type(schema).adapter.validate_json(dumps(scope), extra="ignore")
    except ValidationError as error:
        faults = "; ".join(describe_faults(error))
        name = getattr(schema, "__name__", schema)
        raise ExpectScopeError(
            f"The scope does not fit {name}: {faults}. {_how_to_set(scope)}"
        ) from None
