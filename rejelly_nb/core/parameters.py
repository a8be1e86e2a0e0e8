"""A tool's parameters and description, read from its signature and docstring."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, NotRequired

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, TypeAdapter, with_config
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict

from rejelly_nb.core.jsonvalue import copy_json
from rejelly_nb.errors import ToolDefinitionError

_OPEN_OBJECT = TypeAdapter(dict[str, Any])


@dataclass(frozen=True, slots=True)
class Parameters:
    schema: dict[str, Any]
    adapter: TypeAdapter[Any]
    positional: tuple[str, ...] = ()  # those that can't be passed by name


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and a model would be paid to read them on every turn."""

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
    return _model_parameters(given)


@lru_cache(maxsize=512)
def _model_parameters(model: type[BaseModel]) -> Parameters:
    return _from_adapter(TypeAdapter(model))


@lru_cache(maxsize=1024)
def read_docstring(doc: str | None) -> tuple[str, dict[str, str | None]]:
    """The description, and each parameter's own."""
    parsed = docstring_parser.parse(doc or "")
    described = {param.arg_name: param.description for param in parsed.params}
    if not described:
        return inspect.cleandoc(doc or ""), {}
    return (parsed.description or "").strip(), described


def signature_parameters(fn: Callable[..., Any], name: str, doc: str | None) -> Parameters:
    try:
        signature = inspect.signature(fn, eval_str=True)
        return _build(tuple(signature.parameters.values()), doc)
    except (NameError, ValueError, PydanticUserError, ToolDefinitionError) as error:
        reason = str(error).splitlines()[0]
        raise ToolDefinitionError(f"{name} can't be a tool: {reason}") from None


def _build(parameters: tuple[inspect.Parameter, ...], doc: str | None) -> Parameters:
    _, described = read_docstring(doc)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    fields = {p.name: _field(p, described.get(p.name)) for p in named}
    extra: Any = "allow" if any(p.kind is p.VAR_KEYWORD for p in parameters) else "forbid"
    arguments = with_config(ConfigDict(extra=extra))(TypedDict("Arguments", fields))  # type: ignore[operator]
    positional = tuple(p.name for p in named if p.kind is p.POSITIONAL_ONLY)
    return _from_adapter(TypeAdapter(arguments), positional)


def _field(parameter: inspect.Parameter, description: str | None) -> Any:
    annotation, default = parameter.annotation, parameter.default
    simple_default = type(default) in (str, int, float, bool)
    if annotation is parameter.empty:
        if not simple_default:
            raise ToolDefinitionError(
                f"its parameter `{parameter.name}` has no type, so the model can't know what to "
                f"send. Annotate it, as in `{parameter.name}: str`."
            )
        annotation = type(default)
    if description:
        annotation = Annotated[annotation, Field(description=description)]
    if isinstance(default, FieldInfo):
        return Annotated[annotation, default]
    if default is parameter.empty:
        return annotation
    if simple_default or default is None:
        return Annotated[annotation, Field(default=default)]
    return typing.cast(Any, NotRequired)[annotation]
