"""Making an agent of a cell."""

import ast
import symtable
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import ismodule
from typing import Any
from weakref import WeakKeyDictionary

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

import rejelly_nb
from rejelly_nb.core.agents.agent import Agent, create_agent
from rejelly_nb.core.agents.return_type import promise
from rejelly_nb.core.runtime.models import to_adapter
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.notebook.compiler.checks import check_body
from rejelly_nb.notebook.compiler.header import LIMITS, Header, read_model
from rejelly_nb.notebook.compiler.source import function_source, plain_python, prompt_body

# What a body may use without importing it, and where each comes from.
PROVIDED = dict.fromkeys(dir(rejelly_nb), "rejelly_nb") | {"render_prompt": "rejelly_nb.templates"}


@dataclass(frozen=True, slots=True)
class Definition:
    """What `%agent_export` needs: the function, and the source of each of its options."""

    source: str
    options: dict[str, str]
    budget: float | None
    place: int  # how many cells the history had


definitions: WeakKeyDictionary[Callable[..., Any], Definition] = WeakKeyDictionary()


def define_agent(shell: InteractiveShell, header: Header, body: str) -> Agent[..., Any]:
    with _syntax_errors(lines_above=header.above.count("\n") + 1):
        python = plain_python(body)
        check_body(ast.parse(python), header.definition.returns)
    with _syntax_errors(lines_above=0):
        agent = _define(shell, header, header.name or "agent", python)
    promise(agent.handler)
    return agent


def define_prompt(shell: InteractiveShell, header: Header, template: str) -> Agent[..., Any]:
    if not template.strip():
        raise UsageError("%%prompt: the cell has no text. Put the prompt below this line.")
    with _syntax_errors(lines_above=0):
        body = prompt_body(header, template, prompt_variables(shell))
        return _define(shell, header, header.name or "prompt", body)


def prompt_variables(shell: InteractiveShell) -> list[str]:
    """The names of the scope, and of the user's own values."""
    own = (
        name
        for name, value in shell.user_ns.items()
        if name not in shell.user_ns_hidden and not (callable(value) or ismodule(value))
    )
    return [*shell.meta.rejelly.scope, *own]


@contextmanager
def _syntax_errors(lines_above: int) -> Iterator[None]:
    """IPython would print the whole stack of the magic above a `SyntaxError`."""
    try:
        yield
    except SyntaxError as error:
        where = f"{type(error).__name__} in line {(error.lineno or 1) + lines_above}"
        raise UsageError(f"{where}: {error.msg}: {(error.text or '').strip()}") from None


def _register(shell: InteractiveShell, source: str) -> str:
    """Give the source a file name that tracebacks and `inspect` can read it by."""
    session = shell.meta.rejelly
    return str(shell.compile.cache(source, session.cell or 0, raw_code=source))


def _define(shell: InteractiveShell, header: Header, name: str, body: str) -> Agent[..., Any]:
    namespace, flags = shell.user_ns, header.flags
    options = {key: value for key in LIMITS if (value := getattr(flags, key)) is not None}
    spelled = {key: repr(value) for key, value in options.items()}
    if flags.model:
        options["model"], spelled["model"] = checked_model(flags.model, namespace)
    source = function_source(header, name, body)
    handler = _compile(source, _register(shell, source), namespace, flags.budget)
    definitions[handler] = Definition(source, spelled, flags.budget, len(cells_run(shell)))
    return create_agent(handler, **options)


def checked_model(text: str, namespace: dict[str, Any]) -> tuple[Any, str]:
    """As `read_model`, but a typo fails now, and not in the first run."""
    model, source = read_model(text, namespace)
    try:
        to_adapter(model)
    except ModelConfigError as error:
        raise UsageError(str(error)) from None
    return model, source


def _compile(source: str, filename: str, namespace: dict[str, Any], budget: float | None) -> Any:
    module = ast.parse(source, filename)
    [function] = module.body
    assert isinstance(function, ast.AsyncFunctionDef)
    table = symtable.symtable(source, filename, "exec").lookup(function.name).get_namespace()
    hooks = (global_names(table) - _locals_of(table) - set(namespace)) & set(PROVIDED)
    preamble = ast.parse("\n".join(_preamble(sorted(hooks), budget))).body
    for node in (node for statement in preamble for node in ast.walk(statement)):
        ast.copy_location(node, function)
    after_docstring = int(ast.get_docstring(function) is not None)
    function.body[after_docstring:after_docstring] = preamble
    defined: dict[str, Any] = {}
    try:
        exec(compile(module, filename, "exec", dont_inherit=True), namespace, defined)
        _ = defined[function.name].__annotations__  # from Python 3.14, they are evaluated on demand
    except NameError as error:
        raise UsageError(
            f"In the signature, {error}. Run the cell that defines it first."
        ) from None
    return defined[function.name]


def _preamble(hooks: Iterable[str], budget: float | None) -> Iterable[str]:
    """Statements that bind hooks as locals, unless the notebook has a global of the same name."""
    for name in hooks:
        provided = f"__import__({PROVIDED[name]!r}, fromlist=[{name!r}]).{name}"
        yield f"{name} = globals()[{name!r}] if {name!r} in globals() else {provided}"
    if budget is not None:
        yield f"__import__('rejelly_nb').equip_budget(max_usd={budget!r})"


def _locals_of(table: symtable.SymbolTable) -> set[str]:
    symbols = table.get_symbols()
    return {
        symbol.get_name() for symbol in symbols if symbol.is_local() or symbol.is_declared_global()
    }


def cells_run(shell: InteractiveShell) -> list[str]:
    assert shell.history_manager
    return list(shell.history_manager.input_hist_parsed)


def global_names(table: symtable.SymbolTable) -> set[str]:
    """The names that some code reads from its module."""
    names = {
        symbol.get_name()
        for symbol in table.get_symbols()
        if symbol.is_referenced() and symbol.is_global()
    }
    return names.union(*map(global_names, table.get_children()))
