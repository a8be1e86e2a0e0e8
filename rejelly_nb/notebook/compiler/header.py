"""The first line of an `%%agent` or `%%prompt` cell."""

import argparse
import ast
import keyword
import re
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from rejelly_nb.notebook.compiler.flags import (
    UNREADABLE,
    Flags,
    at_least,
    dollars,
    is_expression,
    split_code,
    unescaped,
)

_SIGNATURE = re.compile(r"(?:(?:async\s+)?def\s+)?(\w*)\s*(.*?):?", re.DOTALL)
LIMITS = {"max_turn_steps": 1, "max_retries": 0, "max_reborns": 0}


def _flags(magic: str) -> Flags:
    flags = Flags(magic).add("--model").add("--budget", type=dollars).switch("--run")
    flags.add("--out").switch("--quiet")
    for name, least in LIMITS.items():
        flags.add(f"--{name.replace('_', '-')}", type=at_least(least))
    return flags


AGENT_FLAGS = _flags("%%agent")
PROMPT_FLAGS = _flags("%%prompt").add("--tools").add("--system", type=unescaped)


@dataclass(frozen=True, slots=True)
class Header:
    """`signature` is `(params) -> T`. `above` is the comments over the magic."""

    name: str | None
    signature: str
    flags: argparse.Namespace
    above: str

    @property
    def runs(self) -> bool:
        return self.name is None or self.flags.run

    @property
    def definition(self) -> ast.AsyncFunctionDef:
        definition = _parse(self.signature)
        assert definition
        return definition


def read_header(flags: Flags, line: str) -> Header:
    above, newline, line = line.rpartition("\n")
    if (split := split_code(line, _is_definition)) is None:
        flags.error(f"can't read {line!r}. Write it as: name(text: str) -> Answer --model local")
    name, signature = _name_and_signature(split[0])
    header = Header(name or None, signature, flags.read(split[1]), above + newline)
    for variable in (header.name, header.flags.out):
        if variable and (not variable.isidentifier() or keyword.iskeyword(variable)):
            flags.error(f"{variable!r} can't be the name of a variable.")
    if not header.runs and (header.flags.out or header.flags.quiet):
        flags.error(f"--out and --quiet are about a run, so add --run, or call {name} later.")
    if header.runs and (required := _required(header.definition.args)):
        flags.error(
            f"to run now, `{required[0]}` needs a default. Or define it by name and call it in "
            f"another cell: %agent {name or 'name'}({required[0]}=...)"
        )
    return header


def parameters_in(line: str) -> list[str]:
    """The parameters that a header names, even if its flags are unfinished."""
    split = split_code(line, _is_definition)
    definition = _parse(_name_and_signature(split[0])[1]) if split else None
    return parameters_of(definition) if definition else []


def parameters_of(definition: ast.AsyncFunctionDef) -> list[str]:
    return [node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)]


def _is_definition(code: str) -> bool:
    return _parse(_name_and_signature(code)[1]) is not None


def _name_and_signature(code: str) -> tuple[str, str]:
    match = _SIGNATURE.fullmatch(code)
    assert match
    name, rest = match.groups()
    return name, rest if rest.startswith("(") else f"() {rest}".rstrip()


def _parse(signature: str) -> ast.AsyncFunctionDef | None:
    try:
        [definition] = ast.parse(f"async def f{signature}:\n    pass").body
    except UNREADABLE:
        return None
    return definition if isinstance(definition, ast.AsyncFunctionDef) else None


def _required(parameters: ast.arguments) -> list[str]:
    positional = [*parameters.posonlyargs, *parameters.args]
    named = zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True)
    required = positional[: len(positional) - len(parameters.defaults)]
    return [arg.arg for arg in [*required, *(arg for arg, default in named if default is None)]]


def read_model(text: str, namespace: dict[str, Any]) -> tuple[Any, str]:
    """A model string or a Python expression. Returns the model, and source that gives it."""
    text = text.strip()
    spelled_out = text == "local" or re.match(r"[\w.-]+:", text) or not is_expression(text)
    if spelled_out or (re.fullmatch(r"[\w./-]+", text) and text.split(".")[0] not in namespace):
        return text, repr(text)
    try:
        return eval(text, namespace), text
    except NameError as error:
        raise UsageError(f"{error}, in the model {text}") from None
