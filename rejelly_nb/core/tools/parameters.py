"""A tool's parameters, read from its signature and docstring."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, NotRequired, cast, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, with_config
from pydantic.fields import FieldInfo
from typing_extensions import TypedDict

from rejelly_nb.core.llm.typed import JsonType
from rejelly_nb.core.tools.docstrings import read_docstring
from rejelly_nb.core.values.functions import cached_by_spelling, innermost, signature_of
from rejelly_nb.core.values.json import copy_json
from rejelly_nb.core.values.recognise import is_secret, is_secret_name
from rejelly_nb.errors import ToolDefinitionError

_OPEN_OBJECT = JsonType(dict[str, Any])
_SIMPLE = (str, int, float, bool)
_EMPTY = inspect.Parameter.empty


@dataclass(frozen=True, slots=True)
class Parameters:
    schema: dict[str, Any]
    json_type: JsonType
    positional: tuple[str, ...] = ()  # those that can't be passed by name

    def validate(self, arguments: str | dict[str, Any]) -> Any:
        """Check a model's JSON, or a caller's Python values."""
        if isinstance(arguments, str):
            return self.json_type.read(arguments)
        return self.json_type.adapter.validator.validate_python(arguments)


def _from_type(annotation: Any, positional: tuple[str, ...] = ()) -> Parameters:
    arguments = JsonType(annotation, titles=False)  # they repeat the names, on every turn
    arguments.schema.pop("title", None)
    return Parameters(arguments.schema, arguments, positional)


def explicit_parameters(given: type[BaseModel] | dict[str, Any]) -> Parameters:
    """A pydantic model is enforced. A JSON schema is passed on, for the tool itself to enforce."""
    if isinstance(given, dict):
        schema = copy_json(given, "parameters")
        return Parameters(schema, _OPEN_OBJECT.shown_as(schema))
    if not (isinstance(given, type) and issubclass(given, BaseModel)):
        raise ToolDefinitionError(
            f"parameters must be a pydantic model or a JSON schema, not {given!r:.60}."
        )
    return _model_parameters(given)


@lru_cache(maxsize=512)
def _model_parameters(model: type[BaseModel]) -> Parameters:
    return _from_type(model)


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
    is_private = is_secret_name(parameter.name) or is_secret(parameter.name, default)
    return default if type(default) in _SIMPLE and not is_private else ...


@cached_by_spelling  # a handler may define its tools anew in every generation
def _build(shape: tuple[tuple[_Field, ...], bool, str | None]) -> Parameters:
    fields, is_open, doc = shape
    _, described = read_docstring(doc)
    types = {field.name: _field_type(field, described.get(field.name)) for field in fields}
    config = with_config(ConfigDict(extra="allow" if is_open else "forbid"))
    arguments = config(TypedDict("Arguments", types))  # type: ignore[operator]
    positional = tuple(field.name for field in fields if field.positional)
    return _from_type(arguments, positional)


def _field_type(field: _Field, description: str | None) -> Any:
    annotation, default = field.annotation, field.default
    if description:
        annotation = Annotated[annotation, Field(description=description)]
    if default is _EMPTY:
        return annotation
    if default is ...:
        return cast(Any, NotRequired)[annotation]
    return Annotated[annotation, default if isinstance(default, FieldInfo) else Field(default)]
