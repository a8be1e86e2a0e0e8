"""`%agent_export`: an agent and all that it uses, as a module."""

import ast
import builtins
import inspect
import pprint
import symtable
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
from IPython.core.error import UsageError

from rejelly_nb.core.agent import Agent
from rejelly_nb.core.model import model_name
from rejelly_nb.core.plain import preview
from rejelly_nb.core.secrets import MASK, is_secret_name, scrub
from rejelly_nb.notebook.define import PROVIDED, Definition, definitions, global_names
from rejelly_nb.notebook.history import Statement, last_bindings
from rejelly_nb.notebook.session import NotebookSession

_MAX_LITERAL_CHARS = 20_000
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), trim_blocks=True, keep_trailing_newline=True
)


def export_agent(session: NotebookSession, name: str, file: str, force: bool) -> str:
    """Write the module, and say what was written and what could not be."""
    if not isinstance(agent := session.shell.user_ns.get(name), Agent):
        raise UsageError(f"%agent_export: {name} is not an agent. `%agent` lists them.")
    module = _Module(session)
    module.need(name)
    model = module.default_model() if agent.config.model is None else None
    scope = module.scope()
    text = _templates.get_template("module.py.jinja").render(
        name=name,
        imports=module.imports(wrapped=bool(scope)),
        blocks=module.blocks,
        missing=module.missing,
        model=model,
        scope=scope,
    )
    path = Path(file).expanduser()
    try:
        with path.open("w" if force else "x", encoding="utf-8") as out:
            out.write(text)
    except FileExistsError:
        raise UsageError(f"%agent_export: {path} exists. Add --force to overwrite it.") from None
    except OSError as error:
        raise UsageError(f"%agent_export: can't write {path}: {error.strerror}.") from None
    missing = f" It can't carry these, so supply them: {', '.join(module.missing)}."
    return f"Wrote {path}.{missing if module.missing else ''}"


class _Module:
    """Gathers source, each piece after what it needs."""

    def __init__(self, session: NotebookSession) -> None:
        self._session, self._namespace = session, session.shell.user_ns
        self._bindings = last_bindings(session.shell)
        self._seen: set[str] = set()
        self._imports: dict[str, None] = {}
        self._provided: set[str] = set()
        self.blocks: list[str] = []
        self.missing = [f"the resource {key!r}" for key in session.providers]

    def need(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if name not in self._namespace or name == "get_ipython":
            if name in PROVIDED:
                self._provided.add(name)
            elif name == "get_ipython":
                self.missing.append("the magics that it uses")
            elif not hasattr(builtins, name) and name not in self._session.scope:
                self.missing.append(name)
            return
        value, statement = self._namespace[name], self._bindings.get(name)
        if isinstance(value, Agent) and _is_cell(value, name):
            self._add(_decorated(definitions[value.handler]))
        elif statement and statement.is_import:
            self._imports[statement.source] = None
        elif statement and _is_code(value) and scrub(statement.source) == statement.source:
            self._add_statement(statement)
        elif literal := _literal(name, value):
            self.blocks.append(f"{name} = {literal}")
        else:
            self.missing.append(f"{name} ({type(value).__name__})")

    def _add_statement(self, statement: Statement) -> None:
        """An assignment runs on import, so it is left out if anything that it reads is."""
        gaps = len(self.missing)
        self._add(statement.source)
        if statement.is_assignment and len(self.missing) > gaps:
            self.blocks[-1] = "\n".join(f"# {line}" for line in statement.source.splitlines())
            self.missing.append(f"what `{statement.source.partition('=')[0].strip()}` holds")

    def _add(self, source: str) -> None:
        self._need_names_in(source)
        if scrub(source) != source:
            source = scrub(source)
            self.missing.append(f"the secret shown as {MASK}")
        if source not in self.blocks:
            self.blocks.append(source.rstrip())

    def _need_names_in(self, source: str) -> None:
        for name in sorted(global_names(symtable.symtable(source, "<export>", "exec"))):
            self.need(name)

    def default_model(self) -> str | None:
        model = self._session.model
        if model is None or isinstance(model, str):
            return model and repr(model)
        names = [name for name, value in self._namespace.items() if value is model]
        if name := next((name for name in names if name in self._bindings), None):
            gaps = len(self.missing)
            self.need(name)
            return name if len(self.missing) == gaps else None
        self.missing.append(f"the model {model_name(model)}")
        return None

    def scope(self) -> str | None:
        whole = {key: v for key, v in self._session.scope.items() if _literal(key, v)}
        self.missing += [f"the scope's {key!r}" for key in self._session.scope if key not in whole]
        return pprint.pformat(whole, width=92, sort_dicts=False) if whole else None

    def imports(self, wrapped: bool) -> list[str]:
        lines = list(self._imports)
        for home in sorted(set(PROVIDED.values())):
            if names := sorted(name for name in self._provided if PROVIDED[name] == home):
                lines.append(f"from {home} import {', '.join(names)}")
        return lines + ["import rejelly_nb"] * wrapped


def _is_cell(agent: Agent[..., Any], name: str) -> bool:
    return agent.handler in definitions and agent.id == name and not agent.is_copy


def _decorated(definition: Definition) -> str:
    options = ", ".join(f"{key}={value}" for key, value in definition.options.items())
    [function] = ast.parse(definition.source).body
    assert isinstance(function, ast.AsyncFunctionDef)
    lines = definition.source.split("\n")
    if definition.budget is not None:
        docstring = function.body[0] if ast.get_docstring(function) is not None else None
        after = docstring.end_lineno if docstring else function.lineno
        lines.insert(after or 0, f"    equip_budget(max_usd={definition.budget!r})")
    lines.insert(function.lineno - 1, f"@create_agent({options})" if options else "@create_agent")
    return "\n".join(lines).lstrip("\n")


def _is_code(value: Any) -> bool:
    """Whether the statement that made it should be run again, rather than its value copied."""
    home = type(value).__module__.partition(".")[0]
    simple = home in ("typing", "types", "re", "pathlib", "rejelly_nb")
    return simple or callable(value) or isinstance(value, ModuleType) or _is_adapter(value)


def _is_adapter(value: Any) -> bool:
    return inspect.isroutine(getattr(type(value), "stream", None)) and hasattr(value, "provider")


def _literal(name: str, value: Any) -> str | None:
    """Source for small, plain data with no secret in it."""
    shown = preview(value)
    if is_secret_name(name) or MASK in repr(scrub(shown)) or len(repr(shown)) > _MAX_LITERAL_CHARS:
        return None
    if type(value).__module__ != "builtins":
        return None
    source = pprint.pformat(value, width=92, sort_dicts=False)
    try:
        ast.literal_eval(source)
    except (ValueError, SyntaxError):
        return None
    return source if len(source) <= _MAX_LITERAL_CHARS else None
