"""A tool's parameters and description, read from its signature and docstring."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, NotRequired, cast, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from rejelly_nb.core.values.functions import cached_by_spelling, innermost, signature_of
from rejelly_nb.core.values.json import copy_json
from rejelly_nb.core.values.secrets import is_secret_name
from rejelly_nb.errors import ToolDefinitionError

_OPEN_OBJECT = TypeAdapter(dict[str, Any])
_SIMPLE = (str, int, float, bool)
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True, slots=True)
class Parameters:
    schema: dict[str, Any]
    adapter: TypeAdapter[Any]
    positional: tuple[str, ...] = ()  # those that can't be passed by name


class _WithoutTitles(GenerateJsonSchema):
    """Leaves titles out of the schema. They repeat the names, and cost tokens on every turn."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _from_adapter(adapter: TypeAdapter[Any], positional: tuple[str, ...] = ()) -> Parameters:
    schema = adapter.json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return Parameters(schema, adapter, positional)


def explicit_parameters(given: type[BaseModel] | dict[str, Any]) -> Parameters:
    """A pydantic model is enforced. A JSON schema is passed on, for the tool itself to enforce."""
    if isinstance(given, dict):
        return Parameters(copy_json(given, "parameters"), _OPEN_OBJECT)
    if not (isinstance(given, type) and issubclass(given, BaseModel)):
        raise ToolDefinitionError(
            f"parameters must be a pydantic model or a JSON schema, not {given!r:.60}."
        )
    return _model_parameters(given)


@lru_cache(maxsize=512)
def _model_parameters(model: type[BaseModel]) -> Parameters:
    return _from_adapter(TypeAdapter(model))


@lru_cache(maxsize=1024)
def read_docstring(doc: str | None) -> tuple[str, dict[str, str | None]]:
    """Split a docstring into the tool's description and those of its parameters."""
    parsed = docstring_parser.parse(doc or "")
    described = {param.arg_name: param.description for param in parsed.params}
    if not described:
        return inspect.cleandoc(doc or ""), {}
    return (parsed.description or "").strip(), described


class _Field(NamedTuple):
    """A parameter, as far as it shapes the schema. `default` is `...` if it is not to be shown."""

    name: str
    annotation: Any
    default: Any
    positional: bool


def signature_parameters(fn: Callable[..., Any], name: str, doc: str | None) -> Parameters:
    """Read parameters from a signature, except those a partial binds: the model can't set them."""
    try:
        declared = signature_of(fn).parameters.values()
        bound = fn.keywords if isinstance(fn, partial) else {}
        offered = [p for p in declared if p.name not in bound]
        named = [p for p in offered if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_open = not bound and any(p.kind is p.VAR_KEYWORD for p in offered)
        return _build((_read_fields(fn, named), is_open, doc))
    except (NameError, SyntaxError, ValueError, PydanticUserError, ToolDefinitionError) as error:
        reason = str(error).splitlines()[0]
        raise ToolDefinitionError(f"{name} can't be a tool: {reason}") from None


def _read_fields(fn: Callable[..., Any], named: list[inspect.Parameter]) -> tuple[_Field, ...]:
    # Skip the return annotation, as its type may be imported only under TYPE_CHECKING.
    written = SimpleNamespace(__annotations__={p.name: _annotation_of(p) for p in named})
    types = get_type_hints(written, getattr(innermost(fn), "__globals__", {}), None, True)
    return tuple(
        _Field(p.name, types[p.name], _default_of(p), p.kind is p.POSITIONAL_ONLY) for p in named
    )


def _annotation_of(parameter: inspect.Parameter) -> Any:
    if parameter.annotation is not _EMPTY:
        return parameter.annotation
    if type(parameter.default) in _SIMPLE:
        return type(parameter.default)
    raise ToolDefinitionError(
        f"its parameter `{parameter.name}` has no type, so the model can't know what to send. "
        f"Annotate it, as in `{parameter.name}: str`."
    )


def _default_of(parameter: inspect.Parameter) -> Any:
    default = parameter.default
    if default is _EMPTY or default is None or isinstance(default, FieldInfo):
        return default
    return default if type(default) in _SIMPLE and not is_secret_name(parameter.name) else ...


@cached_by_spelling  # a handler may define its tools anew in every generation
def _build(shape: tuple[tuple[_Field, ...], bool, str | None]) -> Parameters:
    fields, is_open, doc = shape
    _, described = read_docstring(doc)
    types = {field.name: _field_type(field, described.get(field.name)) for field in fields}
    config = with_config(ConfigDict(extra="allow" if is_open else "forbid"))
    arguments = config(TypedDict("Arguments", types))  # type: ignore[operator]
    positional = tuple(field.name for field in fields if field.positional)
    return _from_adapter(TypeAdapter(arguments), positional)


def _field_type(field: _Field, description: str | None) -> Any:
    annotation, default = field.annotation, field.default
    if description:
        annotation = Annotated[annotation, Field(description=description)]
    if default is _EMPTY:
        return annotation
    if default is ...:
        return cast(Any, NotRequired)[annotation]
    return Annotated[annotation, default if isinstance(default, FieldInfo) else Field(default)]
