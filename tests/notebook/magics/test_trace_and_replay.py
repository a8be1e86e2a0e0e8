from tests.support.kernel import WIDGET

WRITER = "%%agent write(topic)\nequip_system({!r})\nequip_instruction(topic)\nawait prompt_agent()"
TWO_STEPS = "%%agent both(a, b)\n[await write(a), await write(b){}]"


def test_trace_shows_the_last_run_or_a_named_one(kernel):
    kernel.run(WRITER.format("Be brief."))
    kernel.run("first = %agent write('cats ' * 2)\nrun = rj.last_run()\nawait write('dogs')")
    assert "dogs" in kernel.run("%trace").view["text/plain"]
    kernel.run("run.save('saved.jsonl')")
    for name in ("run", "first", kernel.eval("run.id")[1:9], "saved.jsonl"):
        assert "cats" in kernel.run(f"%trace {name}").view["text/plain"]
    assert "is not a run" in kernel.attempt("%trace nonsense").error


def test_the_plain_text_of_a_view_is_the_same_every_time(kernel):
    kernel.run(WRITER.format("Be brief."))
    texts = {kernel.run("await write('x')").view["text/plain"] for _ in range(2)}
    assert len(texts) == 1


def test_diff_compares_with_the_same_agents_run_before(kernel):
    kernel.run(WRITER.format("Be brief."))
    kernel.run("await write('cats')")
    kernel.run("%%agent\n1")
    kernel.run(WRITER.format("Be kind."))
    kernel.run("await write('cats')")
    text = kernel.run("%trace --diff").view["text/plain"]
    assert "- Be brief.\n+ Be kind." in text and "instruction" not in text


def test_diff_prefers_the_run_that_had_the_same_input(kernel):
    kernel.run(WRITER.format("Be brief."))
    kernel.run("await write('cats')\nawait write('dogs')")
    kernel.run("chat = write.chat()\nawait chat('owls')\nawait chat('cats')")
    kernel.run(WRITER.format("Be kind."))
    kernel.run("await write('cats')")
    text = kernel.run("%trace --diff").view["text/plain"]
    assert "+ Be kind." in text and "dogs" not in text and "owls" not in text


def test_the_explorer_is_a_widget(kernel):
    kernel.run("%%agent\n1")
    assert WIDGET in kernel.run("%trace --explore").view


def test_a_job_is_explored_as_a_table_by_its_result_or_its_id(any_kernel):
    any_kernel.run(WRITER.format("Be brief."))
    any_kernel.run("import polars, rejelly_nb\nout = await rejelly_nb.map_agent(write, ['cats'])")
    job = any_kernel.eval("rejelly_nb.last_run().id").strip("'")
    for _ in range(20):  # so that the job is read from the store
        any_kernel.run("await write('dogs')")
    any_kernel.run("other = polars.from_pandas(out)")
    assert "For its rows: %trace out --explore" in any_kernel.attempt("%trace out").error
    for name in "out", "other", job:
        assert 'title="cats"' in str(any_kernel.run(f"%trace {name} --explore").messages)


def test_replay_runs_todays_code_and_pays_only_for_what_changed(any_kernel):
    any_kernel.run(WRITER.format("Be brief."))
    any_kernel.run(TWO_STEPS.format(""))
    any_kernel.run("await both('a', 'b')")
    any_kernel.run(TWO_STEPS.format(", await write('c')"))
    result = any_kernel.run("%replay")
    assert result.value == "['a', 'b', 'c']"
    assert "2 calls reused, saving $0.0004" in result.view["text/plain"]
    assert any_kernel.eval("[call.input for call in echo.calls]") == "['a', 'b', 'c']"


def test_replay_before_a_span_runs_live_from_there(kernel):
    kernel.run(WRITER.format("Be brief."))
    kernel.run(TWO_STEPS.format(""))
    kernel.run("await both('a', 'b')\nsecond = rj.last_run().trace.find('turn')[1].id")
    kernel.run(f"%replay --before {kernel.eval('second')}")
    assert kernel.eval("[call.input for call in echo.calls]") == "['a', 'b', 'b']"
    assert "'generation 1'" in kernel.attempt("%replay --before nowhere").error


def test_replay_keeps_the_settings_of_the_run_and_of_a_fork(kernel):
    kernel.run(WRITER.format("Be brief."))
    kernel.run(
        "m = MockModel('theirs', id='m')\nasync with rj.run_with(model=m):\n    await write('a')"
    )
    assert kernel.eval("%replay") == "'theirs'"
    kernel.run("await write.fork(model=m)('a')")
    assert kernel.eval("%replay") == "'theirs'"
    assert kernel.eval("len(m.calls), len(echo.calls)") == "(2, 0)"


def test_a_saved_run_is_replayed_with_its_typed_arguments(kernel):
    kernel.run("class Topic(BaseModel):\n    name: str")
    kernel.run("%%agent ask(topic: Topic)\nequip_instruction(topic.name)\nawait prompt_agent()")
    kernel.run("await ask(Topic(name='cats'))\nrj.last_run().save('typed.jsonl')")
    assert kernel.eval("%replay typed.jsonl") == "'cats'"
    assert kernel.eval("len(echo.calls)") == "1"


def test_a_saved_run_whose_arguments_were_abridged_is_refused(kernel):
    kernel.run("%%agent size(items)\nlen(items)")
    kernel.run("await size(list(range(5000)))\nrj.last_run().save('long.jsonl')")
    assert "whole arguments" in kernel.attempt("%replay long.jsonl").error
    assert kernel.eval("%replay") == "5000"


def test_a_variable_means_its_own_run_when_others_gave_the_same_value(kernel):
    kernel.run("%%agent check(text)\nTrue")
    kernel.run("first = %agent check('cats')")
    kernel.run("second = %agent check('dogs')\nthird = first")
    assert "cats" in kernel.run("%trace first").view["text/plain"]
    assert "several runs gave" in kernel.attempt("%trace third").error


def test_a_run_may_be_an_expression_or_a_file_named_like_a_variable(kernel):
    kernel.run("%%agent\n'found'")
    kernel.run("run = rj.last_run()\nrun.save('run.jsonl')\nids = {('a', 0): run.id}")
    for name in ("run.jsonl", "ids['a', 0]"):
        assert "found" in kernel.run(f"%trace {name}").view["text/plain"]
    assert kernel.attempt("%trace ids[1]").error.startswith("UsageError: %trace: in ids[1], Key")


def test_a_row_with_a_typed_cell_is_replayed_without_a_call(kernel):
    kernel.run("from datetime import date\nmodel = MockModel('ok')")
    kernel.run("%model model")
    kernel.run("%%prompt remind(due: date)\nDue {{ due }}")
    row = kernel.run("out = await rj.map_agent(remind, ['25/03/2026'])\nprint(out.run_id[0])")
    kernel.run(f"%replay {row.stdout.strip()}")
    assert kernel.run("print(len(model.calls))").stdout == "1\n"


def test_diff_never_picks_another_agents_run(kernel):
    kernel.run("%%agent one()\n1")
    kernel.run("%%agent two()\n2")
    for call in ("await {}()", "async with rj.run_with():\n    await {}()"):
        kernel.run(call.format("one"))
    kernel.run(call.format("two"))
    assert "no earlier run of two" in kernel.attempt("%trace --diff").error


CLERK = """\
%%agent clerk(history)
equip_system(rules)
equip_tool(refund)
reply = await prompt_chat(history)
history += reply.delta
reply.data
"""


def test_replay_uses_the_arguments_as_they_were_and_leaves_them_alone(kernel):
    kernel.run("def refund():\n    print('refunded')\nrules = 'Be kind.'")
    kernel.run("model = MockModel('Done').sequence(calls_tool('refund'))\n%model model")
    kernel.run(CLERK)
    kernel.run("history = [{'role': 'user', 'content': 'Refund me.'}]\nawait clerk(history)")
    for _ in range(2):
        replayed = kernel.run("%replay")
        assert "refunded" not in replayed.stdout
        assert "Nothing could be replayed" not in replayed.view["text/plain"]
        assert kernel.eval("len(history), len(model.calls)") == "(4, 2)"
    kernel.run("rules = 'Be firm.'")
    assert "Nothing could be replayed" in kernel.run("%replay").view["text/plain"]
    assert kernel.eval("len(history)") == "4"


def test_replay_copies_an_object_of_the_notebooks_own_class(kernel):
    kernel.run("class Chat:\n    def __init__(self): self.said = []\nchat = Chat()")
    kernel.run("%%agent note(chat)\nchat.said.append('hi')\nlen(chat.said)")
    kernel.run("await note(chat)")
    assert (kernel.eval("%replay"), kernel.eval("chat.said")) == ("1", "['hi']")


def test_replay_refuses_an_argument_that_changed_and_was_too_large_to_copy(kernel):
    kernel.run("%%agent grow(items)\nitems.append(0)")
    kernel.run("items = [0] * 30_000\nawait grow(items)")
    assert "`items` has changed since the run" in kernel.attempt("%replay").error
    assert kernel.eval("len(items)") == "30001"
