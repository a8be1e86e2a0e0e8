import pytest

ASK = "%%agent ask(text)\nequip_instruction(text)\nawait prompt_agent()"


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%agent f(text: str) -> str\nreturn await prompt_agent()", "write %%agent"),
        ("%agent\nequip_instruction('x')", "write %%agent"),
        ("%%agent f() -> str\nanswer = await prompt_agent()", "has no `return`"),
        ("%%agent f(q)\nasync def f(q):\n    return q", "Remove the `def` line"),
        ("%%prompt f(text)\nSummarise {text}", "Write {{ text }}"),
    ],
)
def test_a_cell_that_could_not_do_what_was_meant_is_refused(kernel, cell, advice):
    [line] = kernel.attempt(cell).error.strip().splitlines()
    assert advice in line


def test_cells_that_only_look_like_those_are_accepted(kernel):
    kernel.run("%%agent f() -> str | None\nanswer = 1")
    kernel.run("%%prompt g(text)\nKeep {text} as it is in: {{ text }}")
    assert kernel.eval("%agent f()\ndef h():\n    return 2\nh()") == "2"


@pytest.mark.parametrize("cell", ["ask('x')", "ask('x').upper()", "rj.map_agent(ask, ['x'])"])
def test_a_forgotten_await_in_a_cell_is_pointed_out(kernel, cell):
    kernel.run(ASK)
    assert "An `await` is missing" in kernel.attempt(cell).stderr


def test_a_value_too_deep_to_print_gets_a_short_error(kernel):
    kernel.run("deep = []\nfor _ in range(5_000):\n    deep = [deep]")
    assert "nested too deeply" in kernel.attempt("%%prompt\n{{ deep }}").error


def test_a_job_that_meets_its_cap_does_not_say_done(kernel):
    kernel.run(ASK)
    view = kernel.run("out = await rj.map_agent(ask, map(str, range(30)), budget=0.001)").view
    assert view["text/plain"].startswith("Over budget: map_agent(ask)")
    assert kernel.eval("rj.last_run().status") == "'over_budget'"


def test_a_jobs_view_names_why_rows_failed_and_counts_failed_tools(kernel):
    kernel.run(
        "def search():\n    return missing\n"
        "m = MockModel(lambda c: 'ok' if len(c.messages) > 1 else calls_tool('search'))"
    )
    kernel.run("%%prompt look(text: str) --model m --tools search\n{{ text }}")
    text = kernel.run("out = await rj.map_agent(look, ['a', 'b', ' '])").view["text/plain"]
    assert "2 tool calls failed" in text.splitlines()[0]
    assert "Rows failed with JobInputError: see run_error" in text


def test_a_job_says_when_its_cap_makes_it_slow(kernel):
    kernel.run(ASK)
    job = "out = await rj.map_agent(ask, map(str, range(10)), reuse=False, budget={})"
    kernel.run("echo.delay = 0.1")
    assert "raise it to go faster" in kernel.run(job.format(0.0022)).view["text/plain"]
    assert "raise it" not in kernel.run(job.format(10)).view["text/plain"]


def test_a_diff_does_not_count_replayed_replies_as_a_saving(kernel):
    kernel.run(ASK)
    kernel.run("await ask('x')\n%replay")
    assert "$0.0002 → $0.0002, as if" in kernel.run("%trace --diff").view["text/plain"]


def test_an_exported_module_warns_of_data_that_it_still_lacks(kernel):
    kernel.run("notes = object()")
    kernel.run("%%agent peek(deep=False)\nnotes if deep else 1")
    kernel.run("%agent_export peek lacking.py\nimport lacking")
    assert "lacking still needs notes" in kernel.run("await lacking.peek()").stderr
