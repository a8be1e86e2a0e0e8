"""The magics that set what every later run starts from."""

import re
from collections.abc import Mapping
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import line_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

import rejelly_nb
from rejelly_nb import store, widgets
from rejelly_nb.core.budget.account import NO_CAP, Cap
from rejelly_nb.core.runtime.models import default_model
from rejelly_nb.core.runtime.scope import with_layer
from rejelly_nb.core.values.wording import format_usd
from rejelly_nb.errors import NotJsonError
from rejelly_nb.notebook import compiler, magics
from rejelly_nb.notebook.compiler.assignments import read_assignments
from rejelly_nb.notebook.compiler.flags import Flags, dollars, is_expression, split_code
from rejelly_nb.notebook.magics.base import SessionMagics
from rejelly_nb.render.format import unconfirmed_text


def _cap(text: str) -> Cap:
    return NO_CAP if text.lower() == "off" else Cap.of(usd=dollars(text))


def _split_model_string(line: str) -> tuple[str, str]:
    text, *rest = re.split(r"\s(?=#|--)", line, maxsplit=1)
    return text.strip(), "".join(rest)


BUDGET_FLAGS = Flags("%budget").add("cap", nargs="?", type=_cap).switch("--live")
MODEL_FLAGS = Flags("%model")
CACHE_WORDS = ("on", "off", "clear")
CACHE_FLAGS = Flags("%cache").add("word", nargs="?", type=str.lower, choices=CACHE_WORDS)


@magics_class
class SetupMagics(SessionMagics):
    @no_var_expand
    @line_magic
    def model(self, line: str) -> None:
        """Set the default model, or show it with its price.

        %model local
        %model openai:gpt-6-luna
        %model my_model
        """
        text, rest = split_code(line, is_expression) or _split_model_string(line)
        MODEL_FLAGS.read(rest)
        if text:
            self.session.model, _ = compiler.checked_model(text, self.shell.user_ns)
        if model := self.session.model or default_model():
            print(magics.describe_model(model))
        else:
            print("No model is chosen. Try `%model local`, or `%model openai:gpt-6-luna`.")

    @no_var_expand
    @needs_local_scope
    @line_magic
    def equip_scope(self, line: str, local_ns: Any = None) -> None:
        """Set the JSON values that every later run reads with expect_scope(), or show them.

            %equip_scope company="Acme" limit=df.price.max()

        Values are Python expressions, and a mapping works too. `name=UNSET` removes a key, and
        --clear removes all. Inside an %%agent cell, it acts on that agent.
        """
        values, clear = self._evaluate("%equip_scope", line, local_ns)
        if values is None and not clear:
            print(magics.describe_values(self.session.scope) or "The scope is empty.")
            return
        try:
            self.session.scope = with_layer({} if clear else self.session.scope, values or {})
        except NotJsonError as error:
            raise UsageError(f"%equip_scope: {error}") from None

    @no_var_expand
    @needs_local_scope
    @line_magic
    def equip_resource(self, line: str, local_ns: Any = None) -> None:
        """Provide objects that every later run reads with expect_resource(), or list them.

            %equip_resource db=connection

        They stay yours to close. `name=UNSET` removes one, and --clear removes all.
        """
        values, clear = self._evaluate("%equip_resource", line, local_ns)
        providers = {} if clear else self.session.providers
        if values is None and not clear:
            listed = (f"{key}: {type(value).__name__}" for key, value in providers.items())
            print("\n".join(listed) or "No resources are provided.")
            return
        merged = {**providers, **(values or {})}
        self.session.providers = {k: v for k, v in merged.items() if v is not rejelly_nb.UNSET}

    def _evaluate(
        self, magic: str, line: str, local_ns: Any
    ) -> tuple[Mapping[str, Any] | None, bool]:
        source, clear = read_assignments(magic, line)
        if source is None:
            return None, clear
        namespace = {"UNSET": rejelly_nb.UNSET, **self.shell.user_ns, **(local_ns or {})}
        try:
            return eval(compile(source, "<magic>", "eval"), namespace), clear
        except NameError as error:
            raise UsageError(f'{magic}: {error}. For text, use quotes: "{error.name}".') from None
        except Exception as error:
            raise UsageError(f"{magic}: {type(error).__name__}: {error}") from None

    @no_var_expand
    @line_magic
    def budget(self, line: str) -> None:
        """Cap all that this kernel spends, or show the budget table.

            %budget 5
            %budget off

        What is spent already counts: setting the cap again resets nothing.
          --live            show a table that keeps up to date
        """
        flags, account = BUDGET_FLAGS.read(line), self.session.account
        if flags.cap is not None:
            account.cap = flags.cap
        if flags.live:
            display(widgets.BudgetWidget())
        elif flags.cap is None:
            self.shell.display_pub.publish(magics.kernel_budget(account))
        else:
            cap = "No cap" if flags.cap is NO_CAP else f"Cap: {format_usd(flags.cap.nano_usd)}"
            spent = format_usd(account.spent.nano_usd)
            if unconfirmed := account.unconfirmed.nano_usd:
                spent += unconfirmed_text(format_usd(unconfirmed))
            print(f"{cap}. This kernel has spent {spent}.")

    @no_var_expand
    @line_magic
    def cache(self, line: str) -> None:
        """Reuse stored replies when a request is unchanged. It is off until you turn it on.

            %cache on

        `%cache clear` removes the stored replies and traces, and keeps the ledger.
        """
        word = CACHE_FLAGS.read(line).word
        if word == "clear":
            store.open_store().clear()
            print("The stored replies and traces are removed. The ledger is kept.")
            return
        if word:
            self.session.caching = word == "on"
        if not self.session.caching:
            print("The cache is off.")
        elif self.session.settings.keep_text:
            print("The cache is on.")
        else:
            print("The cache is on, but Rejelly.keep_text is off, so no new reply is stored.")
