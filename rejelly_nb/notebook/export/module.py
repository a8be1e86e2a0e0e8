"""`%agent_export`: an agent and all that it uses, as a module."""

import ast
import builtins
import inspect
import pprint
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
from IPython.core.error import UsageError

import rejelly_nb
from rejelly_nb.core.agents.agent import Agent
from rejelly_nb.core.llm.adapter import model_name
from rejelly_nb.core.values.secrets import MASK, scrub
from rejelly_nb.notebook.compiler.define import PROVIDED, Definition, definitions
from rejelly_nb.notebook.export.history import Statement, bindings, names_read_by
from rejelly_nb.notebook.export.values import describe, importable_from, literal
from rejelly_nb.notebook.session import NotebookSession
from rejelly_nb.render.format import one_line, printable

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), trim_blocks=True, keep_trailing_newline=True
)


def export_agent(session: NotebookSession, name: str, file: str, force: bool) -> str:
    """Write the module, and say what was written and what could not be."""
    if not isinstance(session.shell.user_ns.get(name), Agent):
        raise UsageError(f"%agent_export: {name} is not an agent. `%agent` lists them.")
    module = _Module(session)
    module.need(name)
    without_model = module.agents_without_model()
    model = module.default_model() if without_model else None
    scope = module.scope()
    if module.unsupplied:
        module.need("rejelly_nb")
    missing = [printable(one_line(what)) for what in module.missing]
    text = _templates.get_template("module.py.jinja").render(
        name=name,
        imports=module.imports(),
        blocks=module.blocks,
        missing=missing,
        variables=module.unsupplied,
        model=model,
        without_model=without_model,
        scope=scope,
    )
    path = Path(file).expanduser()
    _write(path, text, force)
    said = [f"Wrote {path}."]
    if module.copied:
        copied = printable(", ".join(module.copied))
        said.append(f"It holds a copy of this data, so check it before you share it: {copied}.")
    if missing:
        said.append(f"It can't carry these, so supply them: {', '.join(missing)}.")
    return " ".join(said)


def _write(path: Path, text: str, force: bool) -> None:
    """A file that holds this very text is no obstacle, so that Run All works twice."""
    try:
        is_same = path.is_file() and path.read_text("utf-8", errors="replace") == text
        with path.open("w" if force or is_same else "x", encoding="utf-8") as out:
            out.write(text)
    except FileExistsError:
        raise UsageError(
            f"%agent_export: {path} exists, and differs. Add --force to overwrite it."
        ) from None
    except OSError as error:
        raise UsageError(f"%agent_export: can't write {path}: {error.strerror}.") from None


class _Module:
    """Gathers source, each piece after what it needs."""

    def __init__(self, session: NotebookSession) -> None:
        self._session, self._namespace = session, session.shell.user_ns
        self._bindings = bindings(session.shell)
        self._seen: set[str] = set()
        self._imports: dict[str, None] = {}
        self._provided: set[str] = set()
        self._names_of_copies: dict[int, str] = {}
        self.blocks: list[str] = []
        self.copied: list[str] = []
        self.missing = [f"the resource {key!r}" for key in session.providers]
        self.unsupplied: list[str] = []  # the variables among what is missing

    def need(self, name: str) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if name == "get_ipython":
            self.missing.append("the magics that it uses")
        elif name == "rejelly_nb":
            self._imports["import rejelly_nb"] = None
        elif name in self._namespace:
            self._export(name, self._namespace[name], self._bindings.get(name, []))
        elif name in PROVIDED:
            self._provided.add(name)
        elif not hasattr(builtins, name) and name not in self._session.scope:
            self.missing.append(name)

    def _export(self, name: str, value: Any, statements: list[Statement]) -> None:
        cell = definitions.get(value.handler) if isinstance(value, Agent) else None
        later = [each for each in statements if cell and each.place >= cell.place]
        if cell and value.id == name and all(each.builds_on(name) for each in later):
            self._add(
                _decorated(cell, self._qualified("create_agent"), self._qualified("equip_budget"))
            )
            statements = later
        elif not _can_repeat(statements, name, value):
            self._export_value(name, value)
            return
        for statement in statements:
            self._add_statement(statement)

    def _export_value(self, name: str, value: Any) -> None:
        if home := importable_from(name, value):
            self._imports[f"from {home} import {name}"] = None
        elif first := self._names_of_copies.get(id(value)):
            self._add(f"{name} = {first}")
        elif source := literal(name, value):
            if isinstance(value, list | dict | set):  # a change must show under each of its names
                self._names_of_copies[id(value)] = name
            self._add(f"{name} = {source}")
            self.copied.append(describe(name, value))
        elif source := self._list_of_names(value):
            self._add(f"{name} = {source}")
        else:
            self.missing.append(f"{name} ({type(value).__name__})")
            self.unsupplied.append(name)

    def _list_of_names(self, value: Any) -> str | None:
        """Source for a list such as `[find_order, refund]`."""
        if type(value) not in (list, tuple) or not all(map(callable, value)):
            return None
        names = [getattr(item, "__name__", "") for item in value]
        if any(
            self._namespace.get(name) is not item for name, item in zip(names, value, strict=True)
        ):
            return None
        return f"[{', '.join(names)}]" if type(value) is list else f"({', '.join(names)},)"

    def _qualified(self, hook: str) -> str:
        """Our hook's name, qualified if the notebook has another, such as LangChain's."""
        ours = getattr(rejelly_nb, hook)
        return hook if self._namespace.get(hook, ours) is ours else f"rejelly_nb.{hook}"

    def _add_statement(self, statement: Statement) -> None:
        """Add a statement. An assignment that reads something missing is commented out."""
        if statement.is_import:
            self._imports[statement.source] = None
            return
        gaps = len(self.missing)
        self._add(statement.source)
        if statement.is_assignment and len(self.missing) > gaps:
            self.blocks[-1] = "\n".join(f"# {line}" for line in statement.source.splitlines())
            self.missing.append(f"what `{statement.source.partition('=')[0].strip()}` holds")

    def _add(self, source: str) -> None:
        for name in sorted(names_read_by(source)):
            self.need(name)
        if scrub(source) != source:
            source = scrub(source)
            self.missing.append(f"the secret shown as {MASK}")
        if source not in self.blocks:
            self.blocks.append(source.rstrip())

    def agents_without_model(self) -> list[str]:
        """The names of the exported agents that the notebook's model serves."""
        values = {name: self._namespace.get(name) for name in sorted(self._seen)}
        return [
            name
            for name, value in values.items()
            if isinstance(value, Agent)
            and value.config.model is None
            and name not in self.unsupplied
            and f"what `{name}` holds" not in self.missing
        ]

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
        whole = {key: v for key, v in self._session.scope.items() if literal(key, v)}
        self.missing += [f"the scope's {key!r}" for key in self._session.scope if key not in whole]
        if not whole:
            return None
        self.need("rejelly_nb")
        self.copied += [describe(f"the scope's {key!r}", value) for key, value in whole.items()]
        return pprint.pformat(whole, width=92, sort_dicts=False)

    def imports(self) -> list[str]:
        lines = list(self._imports)
        for home in sorted(set(PROVIDED.values())):
            if names := sorted(name for name in self._provided if PROVIDED[name] == home):
                lines.append(f"from {home} import {', '.join(names)}")
        return lines


def _can_repeat(statements: list[Statement], name: str, value: Any) -> bool:
    """Whether to run these statements again, rather than copy the value that they made."""
    if not statements or any(scrub(each.source) != each.source for each in statements):
        return False
    if all(each.is_import for each in statements):
        return True
    return _is_code(value) and not statements[0].builds_on(name)


def _decorated(definition: Definition, decorator: str, budget_hook: str) -> str:
    options = ", ".join(f"{key}={value}" for key, value in definition.options.items())
    [function] = ast.parse(definition.source).body
    assert isinstance(function, ast.AsyncFunctionDef)
    lines = definition.source.split("\n")
    if definition.budget is not None:
        docstring = function.body[0] if ast.get_docstring(function) is not None else None
        after = docstring.end_lineno if docstring else function.lineno
        lines.insert(after or 0, f"    {budget_hook}(max_usd={definition.budget!r})")
    lines.insert(function.lineno - 1, f"@{decorator}({options})" if options else f"@{decorator}")
    return "\n".join(lines).lstrip("\n")


def _is_code(value: Any) -> bool:
    home = type(value).__module__.partition(".")[0]
    simple = home in ("typing", "types", "re", "pathlib", "rejelly_nb")
    return simple or callable(value) or isinstance(value, ModuleType) or _is_adapter(value)


def _is_adapter(value: Any) -> bool:
    return inspect.isroutine(getattr(type(value), "stream", None)) and hasattr(value, "provider")
