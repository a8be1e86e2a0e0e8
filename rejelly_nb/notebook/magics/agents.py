"""The magics that define and run agents."""

import ast
import inspect
import sys
from collections.abc import Coroutine
from contextlib import nullcontext
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import (
    cell_magic,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)

import rejelly_nb
from rejelly_nb.core.agents.sync import run_sync
from rejelly_nb.notebook import compiler, export, magics
from rejelly_nb.notebook.compiler.checks import check_line_magic
from rejelly_nb.notebook.compiler.flags import Flags, dollars, is_expression, split_code
from rejelly_nb.notebook.compiler.header import AGENT_FLAGS, PROMPT_FLAGS, Header, read_header
from rejelly_nb.notebook.magics.base import SessionMagics
from rejelly_nb.notebook.magics.chat import CHAT_FLAGS, TRANSCRIPT_FLAGS, find_chat, read_line, send

CALL_FLAGS = Flags("%agent").add("--budget", type=dollars).switch("--quiet")
REPLAY_FLAGS = Flags("%replay").add("run", nargs="?").add("--before")
EXPORT_FLAGS = Flags("%agent_export").add("name").add("file", nargs="?").switch("--force")

Work = Coroutine[Any, Any, Any]


@magics_class
class AgentMagics(SessionMagics):
    """A magic that runs an agent makes a coroutine. A kernel awaits it; elsewhere it blocks."""

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def agent(self, line: str, cell: str | None = None, local_ns: Any = None) -> Any:
        """Define an agent from the cell's Python, or run one.

            %%agent triage(ticket: str) -> Triage
            equip_instruction(ticket)
            return await prompt_agent(Triage)

            answer = %agent triage("Where is my order?")

        Hooks need no import in the body, and its last expression is returned. Without a name,
        the body runs at once. `%agent` alone lists the agents.

        Flags of %%agent:
          --model M         a model string, or a variable that holds a model
          --budget USD      cap each call of the agent
          --run             call it now, with its defaults
          --out VAR         bind the value in place of showing it
          --quiet           show no trace
          --max-turn-steps N, --max-retries N, --max-reborns N

        After its expression, %agent takes --budget and --quiet.
        """
        return self._block_on(self._plan("agent", line, cell, local_ns))

    @no_var_expand
    @cell_magic
    def prompt(self, line: str, cell: str) -> Any:
        """Define an agent from a prompt, or without a name run it at once.

            %%prompt triage(ticket) -> Triage --system "You sort tickets." --tools find_order
            Sort this ticket for {{ company }}: {{ ticket }}

        The cell is a Jinja template over the parameters, the scope and the notebook's variables,
        in that order. `-> T` is the answer's type. It takes the flags of %%agent, and:
          --system TEXT     the system prompt, also a template
          --tools A,B       functions or agents that the model may call
        """
        return self._block_on(self._plan("prompt", line, cell))

    @no_var_expand
    @line_cell_magic
    def chat(self, line: str, cell: str | None = None) -> Any:
        """Send the cell's text, as typed, to an agent's conversation or to a Chat.

            %%chat support
            Where is A-17?

        Running the cell again replaces its turn, and drops the later ones. `%chat support` gives
        the Chat, which shows its transcript.
          --new             start afresh
          --budget USD      cap this turn
          --out VAR         bind the answer
          --quiet           show no trace
        """
        return self._block_on(self._plan("chat", line, cell))

    @no_var_expand
    @line_magic
    def replay(self, line: str) -> Any:
        """Repeat a run on today's code. What is unchanged is served from its record, free.

            %replay
            %replay first --before "turn 2"

        Give a run, its id or a .jsonl file; the default is the last run.
          --before SPAN     from this span on (an id or a name), all runs live
        """
        return self._block_on(self._plan("replay", line))

    @no_var_expand
    @line_magic
    def agent_export(self, line: str) -> None:
        """Write an agent, with the classes, tools, agents and imports it uses, as a module.

          %agent_export triage triage.py

        --force           overwrite the file
        """
        flags = EXPORT_FLAGS.read(line)
        path = flags.file or f"{flags.name}.py"
        print(export.export_agent(self.session, flags.name, path, flags.force))

    async def awaited(self, magic: str, line: str, cell: str | None = None) -> Any:
        """The async form of a magic, which `AwaitMagics` calls for a kernel's top-level magics."""
        work = self._plan(magic, line, cell)
        return work and await work

    def _block_on(self, work: Work | None) -> Any:
        return work and run_sync(work)

    def _plan(
        self, magic: str, line: str, cell: str | None = None, local_ns: Any = None
    ) -> Work | None:
        if magic == "replay":
            flags = REPLAY_FLAGS.read(line)
            run = self.find_run("%replay", flags.run)
            return self._shown(magics.replay_run(run, flags.before, self.shell.user_ns))
        if magic == "chat":
            return self._chat(line, cell)
        if cell is None:
            return self._plan_call(line, local_ns)
        header = read_header(PROMPT_FLAGS if magic == "prompt" else AGENT_FLAGS, line)
        define = compiler.define_prompt if magic == "prompt" else compiler.define_agent
        agent = define(self.shell, header, cell)
        if header.name:
            self.shell.user_ns[header.name] = agent
        return self._run_cell(agent(), header) if header.runs else None

    def _plan_call(self, line: str, local_ns: dict[str, Any] | None) -> Work | None:
        if cell := self.session.current:
            check_line_magic(cell.info.raw_cell or "")
        if (split := split_code(line, is_expression)) is None:
            raise UsageError(f"%agent: {line!r} is not a Python expression. Write: %agent f(text)")
        code, flags = split[0], CALL_FLAGS.read(split[1])
        if not code:
            print(magics.list_agents(self.shell.user_ns))
            return None
        namespace = self.shell.user_ns
        if local_ns is not None and local_ns is not namespace:
            namespace = namespace | local_ns
        return self._shown(_evaluate(code, namespace, flags.budget), flags.quiet)

    async def _chat(self, line: str, cell: str | None) -> Any:
        parser = TRANSCRIPT_FLAGS if cell is None else CHAT_FLAGS
        flags = read_line(parser, line)
        found = self._evaluated(parser.prog, flags.name)
        chat = find_chat(self.session, parser.prog, flags.name, found)
        if cell is None:
            return chat
        return await self._shown(send(self.session, chat, flags, cell), flags.quiet)

    async def _run_cell(self, call: Work, header: Header) -> Any:
        value = await self._shown(call, header.flags.quiet)
        if header.flags.out:
            self.shell.user_ns[header.flags.out] = value
            return None
        return value

    async def _shown(self, work: Work, quiet: bool = False) -> Any:
        if (cell := self.session.current) is None:
            return await work
        cell.quiet = quiet
        try:
            return await work
        finally:
            cell.quiet = False
            if _is_one_magic(cell.info.raw_cell or ""):  # so the view precedes the result
                cell.finish_view(sys.exception())


def _is_one_magic(source: str) -> bool:
    lines = [line for line in source.splitlines() if line.strip()[:1] not in ("", "#")]
    return len(lines) == 1 or (
        bool(lines) and lines[0].startswith(("%%agent", "%%prompt", "%%chat"))
    )


async def _evaluate(code: str, namespace: dict[str, Any], budget: float | None) -> Any:
    compiled = compile(code, "<magic>", "eval", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    name = code.removeprefix("await ").partition("(")[0]
    capped = (
        rejelly_nb.run_with(budget=budget, trace={"name": name}) if budget is not None else None
    )
    async with capped or nullcontext():
        try:
            value = eval(compiled, namespace)
            if compiled.co_flags & inspect.CO_COROUTINE:  # it has an `await` of its own
                value = await value
                if not inspect.isawaitable(value):
                    return value
        except NameError as error:
            if error.name != name:
                raise
            raise UsageError(f"%agent: {name} is not defined. Run its cell first.") from None
        if inspect.isawaitable(value):
            return await value
    if hasattr(value, "run_sync"):
        raise UsageError(f"%agent needs a call, with its arguments: %agent {code}(...)")
    raise UsageError(f"%agent needs an agent call or an awaitable, not {type(value).__name__}.")
