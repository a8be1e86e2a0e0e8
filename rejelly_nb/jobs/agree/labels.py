"""An agent's answers as labels, one for each field."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from inspect import Signature, formatannotation
from types import NoneType
from typing import Any, Literal, get_origin

from pydantic import BaseModel, RootModel
from typing_extensions import get_type_hints, is_typeddict

from rejelly_nb.core.agents.agent import Agent, typed_signature
from rejelly_nb.errors import JobInputError
from rejelly_nb.jobs.declared import bare, options_of
from rejelly_nb.jobs.results import fields_of, is_record, unwrapped

Path = tuple[str, ...]

_MAX_DEPTH = 4
_NEEDED = "agree= needs answers made of labels: a Literal, an Enum, a bool, or a record of these."


class Labels:
    """Raises unless the agent declares an answer that is made of labels alone."""

    def __init__(self, agent: Agent[..., Any]) -> None:
        self._agent_id = agent.id
        declared = typed_signature(agent).return_annotation
        if declared is Signature.empty:
            raise JobInputError(
                f"{_NEEDED} {agent.id} declares no return type. Give it one, as in "
                '-> Literal["yes", "no"].'
            )
        self._paths = list(self._paths_in(declared, ()))

    def identify(self, answer: Any) -> tuple[str, ...]:
        """Two answers agree if this is the same for both.

        What an answer has beyond its declared fields counts too, as the student would copy it.
        """
        first, *others = (repr(_at(answer, path)) for path in self._paths)
        return first + "".join(self._undeclared(answer, ())), *others

    def _undeclared(self, value: Any, path: Path) -> Iterator[str]:
        if path in self._paths:
            return
        if is_record(value := unwrapped(value), 0) and len(path) < _MAX_DEPTH:
            for name, inner in fields_of(value).items():
                yield from self._undeclared(inner, (*path, name))
        elif value is not None:
            yield f" {path} {value!r}"

    def describe(self, answer: Any) -> list[str]:
        return [
            f"{'.'.join(path)}: {_at(answer, path)}" if path else str(_at(answer, path))
            for path in self._paths
        ]

    def _paths_in(self, annotation: Any, path: Path) -> Iterator[Path]:
        options = [option for option in _options(annotation) if option is not NoneType]
        if options and all(map(_is_label, options)):
            yield path
        elif len(options) == 1 and len(path) < _MAX_DEPTH and (inner := _fields_of(options[0])):
            for name, kind in inner.items():
                yield from self._paths_in(kind, (*path, name))
        else:
            spelled = formatannotation(annotation).replace("__main__.", "")
            whose = f"The field {'.'.join(path)} of {self._agent_id}'s answer is"
            raise JobInputError(
                f"{_NEEDED} {whose if path else f'{self._agent_id} returns'} {spelled:.200}. Have "
                "the agent return only its labels, or leave agree= out."
            )


def _options(annotation: Any) -> list[Any]:
    options = options_of(bare(annotation))
    if len(options) > 1:
        return [inner for option in options for inner in _options(option)]
    [kind] = options
    is_wrapper = isinstance(kind, type) and issubclass(kind, RootModel)
    return _options(kind.model_fields["root"].annotation) if is_wrapper else [kind]


def _is_label(kind: Any) -> bool:
    return get_origin(kind) is Literal or (isinstance(kind, type) and issubclass(kind, bool | Enum))


def _fields_of(kind: Any) -> dict[str, Any]:
    """Nothing, unless it is a record whose fields are all known."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        is_open = kind.model_config.get("extra") == "allow"
        return (
            {} if is_open else {name: each.annotation for name, each in kind.model_fields.items()}
        )
    with suppress(NameError):
        if is_typeddict(kind):
            return get_type_hints(kind)
        if is_dataclass(kind):
            hints = get_type_hints(kind)
            return {field.name: hints[field.name] for field in fields(kind)}
    return {}


def _at(answer: Any, path: Path) -> Any:
    value = unwrapped(answer)
    for name in path:
        value = unwrapped(
            value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
        )
    return value
