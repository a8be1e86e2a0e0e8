import pytest

from tests.support.programs import free_port

SHOUT = "%%agent shout(text: str) -> str\nequip_instruction(text)\n(await prompt_agent()).upper()"


def test_a_named_cell_defines_an_agent_and_does_not_run_it(any_kernel):
    assert not any_kernel.run(SHOUT).displays
    assert any_kernel.eval("len(echo.calls)") == "0"
    assert any_kernel.run("x = %agent shout('hi')\nx").value == "'HI'"


def test_a_cell_with_no_name_runs_at_once_and_gives_its_value(any_kernel):
    result = any_kernel.run("%%agent\nequip_instruction('hi')\nreturn await prompt_agent()")
    assert result.value == "'hi'"
    assert result.view["text/plain"].startswith("Done: agent · 110 tokens, $0.0002")
    assert set(result.view) == {"text/html", "text/plain"}


def test_assignments_are_local_and_globals_are_live(kernel):
    kernel.run("%%agent peek()\ninner = outer + 1\ninner")
    kernel.run("outer = 41")
    assert kernel.eval("await peek(), 'inner' in globals()") == "(42, False)"


def test_hooks_need_no_import_and_add_no_names(kernel):
    before = kernel.eval("sorted(n for n in globals() if n[0] != '_')")
    body = "%%agent --out _x\ndef nested():\n    return equip_memory('k', 7)[0]\nnested()"
    kernel.run(body)
    assert kernel.eval("_x") == "7"
    assert kernel.eval("sorted(n for n in globals() if n[0] != '_')") == before


def test_a_users_own_name_wins_over_a_hook_even_if_defined_later(kernel):
    kernel.run("%%agent pick()\ntool")
    assert "function" in kernel.eval("await pick()")
    kernel.run("tool = 'mine'")
    assert kernel.eval("await pick()") == "'mine'"


def test_editing_and_rerunning_cells_takes_effect(any_kernel):
    any_kernel.run("class Answer(BaseModel):\n    a: int = 1")
    any_kernel.run("%%agent ask() -> Answer\nequip_instruction('{}')\nawait prompt_agent(Answer)")
    any_kernel.run("class Answer(BaseModel):\n    b: int = 2")
    assert any_kernel.eval("%agent ask()") == "Answer(b=2)"
    any_kernel.run("%%agent ask()\n'edited'")
    assert any_kernel.eval("%agent ask()") == "'edited'"


def test_flags_set_the_model_limits_and_output(kernel):
    kernel.run("other = MockModel('other')")
    header = "%%agent f(n=2) --model other --max-retries 0 --run --out got --quiet  # a note"
    result = kernel.run(f"# above\n\n{header}\nequip_instruction('x')\nawait prompt_agent() * n")
    assert not result.displays and result.value is None
    assert kernel.eval("got, f.config.max_retries") == "('otherother', 0)"


def test_a_budget_flag_caps_every_call_of_the_agent(kernel):
    kernel.run("%%agent f() --budget $0.0001\nequip_instruction('x')\nawait prompt_agent()")
    assert "The cap of $0.0001 on the agent f" in kernel.attempt("await f()").error
    assert kernel.eval("len(echo.calls)") == "0"


def test_text_in_the_body_is_kept_as_typed(kernel):
    result = kernel.run('%%agent\n"""doc"""\ntext = """a\n  >>> b\n{x} $y"""\ntext')
    assert result.value == repr("a\n  >>> b\n{x} $y")


def test_the_line_magic_expands_nothing_and_sees_a_functions_locals(kernel):
    kernel.run(SHOUT)
    kernel.run("x = 1\ndef f(word):\n    said = %agent shout(word + ' {x} $x')\n    return said")
    assert kernel.eval("f('a')") == "'A {X} $X'"


def test_the_line_magic_may_await_an_argument(kernel):
    kernel.run(SHOUT)
    assert kernel.eval("%agent shout(await shout('a') + 'b')") == "'AB'"
    assert kernel.eval("%agent await shout('a')") == "'A'"


def test_the_line_magic_alone_lists_the_agents(kernel):
    kernel.run(SHOUT)
    assert kernel.run("%agent").stdout == "shout(text: str) -> str\n"


def test_many_runs_in_a_cell_share_one_view(any_kernel):
    any_kernel.run(SHOUT)
    result = any_kernel.run(
        "for w in 'ab':\n    %agent shout(w)\nawait shout('c')\nshout.run_sync('d')"
    )
    assert result.view["text/plain"].startswith("Done: 4 runs · 440 tokens, $0.0008")


@pytest.mark.parametrize(
    "cell",
    [
        "%%time\nx = %agent shout('a')",
        "%%time\n%%agent --out x\nawait shout('a')",
        "%%capture\nx = %agent shout('a')",
        "%%capture\nx = shout.run_sync('a')",
        "_ = open('s.ipy', 'w').write('x = %agent shout(\"a\")')\n%run -i s.ipy",
        "%autoawait off\nget_ipython().run_cell('x = %agent shout(\"a\")')\n%autoawait on",
    ],
)
def test_magics_work_where_nothing_can_await_them(any_kernel, cell):
    any_kernel.run(SHOUT)
    result = any_kernel.run(cell)
    assert bool(result.displays) != cell.startswith("%%capture")
    assert any_kernel.eval("x") == "'A'"
    assert any_kernel.eval("await asyncio.wait_for(shout('b'), 30)") == "'B'"


def test_a_traceback_shows_the_cells_lines_and_none_of_the_runtime(any_kernel):
    any_kernel.run("# note\n%%agent broken(n)\nx = 1\nx / n")
    result = any_kernel.attempt("%agent broken(0)")
    assert "line 4" in result.error and "x / n" in result.error
    assert "ZeroDivisionError" in result.error and "rejelly_nb" not in result.error
    assert result.view["text/plain"].startswith("Failed: broken")


def test_a_failed_run_keeps_its_spend(kernel):
    result = kernel.attempt("%%agent\nequip_instruction('x')\nawait prompt_agent(int)")
    assert not result.ok and "No valid answer in 4 attempts" in result.error
    assert len(result.error.splitlines()) < 14
    assert kernel.eval("rj.last_run().usage.cost_usd") == "0.0008"


def test_a_syntax_error_names_the_cells_line(kernel):
    error = kernel.attempt("%%agent f()\nx = 1\ny = (x +\n").error
    assert "SyntaxError" in error and "line 3" in error and "rejelly_nb" not in error


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%%agent f() --modle x\n1", "Did you mean --model?"),
        ("%%agent f(a,, b)\n1", "Write it as: name(text: str)"),
        ("%%agent f() --budget lots\n1", "Write dollars as 5"),
        ("%%agent f() --max-retries -1\n1", "whole number"),
        ("%%agent f(a) --run\n1", "`a` needs a default"),
        ("%%agent f() --out x\n1", "add --run"),
        ("%%agent f() -> Missing\n1", "'Missing' is not defined"),
        ("%%agent f() --model opnai:gpt-5\n1", "Did you mean 'openai:gpt-5'?"),
        ("%%agent f()\n# nothing", "no code"),
        ("%%agent f()\n%model local", "give it a cell of its own"),
        ("%%agent f()\n%agent g() --budget 1", "takes no flags"),
        ("%%prompt f(a, a)\nx", "duplicate argument"),
        ("%model echo --budget 5", "--budget is unknown"),
        ("%agent nope(1)", "nope is not defined"),
        ("%agent 1 +", "not a Python expression"),
        ("%agent 1", "needs an agent call"),
    ],
)
def test_misuse_is_one_line_that_says_what_to_do(kernel, cell, advice):
    result = kernel.attempt(cell)
    assert not result.ok
    [line] = result.error.strip().splitlines()
    assert line.startswith("UsageError") and advice in line


def test_with_no_model_the_error_shows_the_ways_to_choose_one(kernel):
    kernel.run("get_ipython().meta.rejelly.model = None")
    error = kernel.attempt("%%agent\nequip_instruction('x')\nawait prompt_agent()").error
    assert "%model local" in error and "REJELLY_MODEL" in error


def test_a_missing_key_and_a_dead_server_get_short_errors(kernel):
    ask = "\nequip_instruction('x')\nawait prompt_agent()"
    assert "OPENAI_API_KEY" in kernel.attempt("%%agent --model openai:gpt-6-luna" + ask).error
    address = f"127.0.0.1:{free_port()}"
    kernel.run(f"dead = rj.models.OpenAIModel('m', base_url='http://{address}/v1')")
    error = kernel.attempt("%%agent --model dead" + ask).error
    assert address in error and len(error.splitlines()) < 14


def test_a_hook_outside_an_agent_says_where_it_belongs(kernel):
    error = kernel.attempt("rj.equip_system('x')").error
    assert "Use it in an %%agent cell" in error and "rejelly_nb/" not in error


def test_sys_exit_in_a_child_task_does_not_kill_the_kernel(any_kernel):
    any_kernel.run("%%agent quitter()\nraise SystemExit(3)")
    assert "sys.exit(3)" in any_kernel.attempt("%%agent\nawait asyncio.gather(quitter())").error
    assert any_kernel.eval("1 + 1") == "2"


def test_a_thousand_runs_in_a_cell_save_little_and_send_little(kernel):
    kernel.run(SHOUT)
    result = kernel.run("for i in range(1000):\n    await shout(f'row {i} ' * 200)")
    assert result.view["text/plain"].startswith("Done: 1,000 runs · 110,000 tokens, $0.20")
    assert len(str(result.view).encode()) < 200_000
    assert len(result.messages) < 200
