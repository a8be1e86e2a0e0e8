import pytest

READ = "%%agent\ndict(expect_scope())"
ASK = "%%agent ask(text='x')\nequip_instruction(text)\nawait prompt_agent()"


@pytest.mark.parametrize(
    ("line", "scope"),
    [
        ("a=1 b=max(2, 3) + 1", {"a": 1, "b": 4}),
        ("a = 1, b = 'x=y, z' # c=3", {"a": 1, "b": "x=y, z"}),
        ("a=dict(k=1) b=1 == 1 c='{n} $n'", {"a": {"k": 1}, "b": True, "c": "{n} $n"}),
        ("{'a b': 1} c=[1, 2],", {"a b": 1, "c": [1, 2]}),
        ("a='é' b=1, 2", {"a": "é", "b": [1, 2]}),
    ],
)
def test_scope_values_are_python_expressions(kernel, line, scope):
    kernel.run(f"n = 5\n%equip_scope {line}")
    assert kernel.eval(READ) == repr(scope)


def test_keys_are_removed_by_unset_and_clear(kernel):
    kernel.run("%equip_scope a=1 b=2\n%equip_scope a=UNSET")
    assert kernel.run("%equip_scope").stdout == "b = 2\n"
    kernel.run("%equip_scope --clear c=3")
    assert kernel.eval(READ) == "{'c': 3}"


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("a=2 when=time", "scope['when'] is of type module"),
        ("company=Acme", 'use quotes: "Acme"'),
        ("a=(1", "not closed"),
        ("a=Acme Ltd", "Write name=value"),
        ("--claer", "can't read '--claer'"),
    ],
)
def test_a_bad_scope_line_changes_nothing(kernel, line, advice):
    kernel.run("%equip_scope a=1")
    [error] = kernel.attempt(f"%equip_scope {line}").error.strip().splitlines()
    assert advice in error
    assert kernel.eval(READ) == "{'a': 1}"


def test_inside_a_body_the_scope_magic_acts_on_that_agent(kernel):
    kernel.run("%equip_scope a=1 b=1\n")
    kernel.run("%%agent child()\ndict(expect_scope())")
    parent = "%%agent\nn = 2\n%equip_scope a=n b=UNSET\nseen = %agent child()\nseen"
    assert kernel.eval(parent) == "{'a': 2}"
    assert kernel.eval(READ) == "{'a': 1, 'b': 1}"


def test_secrets_are_masked_in_views_listings_and_the_store(kernel):
    kernel.run("%equip_scope api_key='sk-' + 'live-4f9a8b7c6d'")
    leaky = "%%prompt --out _\nUse {{ api_key }}"
    shown = str(kernel.run(leaky).messages) + kernel.run("%equip_scope").stdout
    stored = b"".join(path.read_bytes() for path in (kernel.folder / ".rejelly").iterdir())
    assert "Use ••••••" in shown and "4f9a8b7c6d" not in shown and b"4f9a8b7c6d" not in stored


def test_resources_reach_agents_as_the_very_objects(kernel):
    kernel.run("conn = object()\n%equip_resource db=conn")
    assert kernel.eval("%%agent\nexpect_resource('db') is conn") == "True"
    assert kernel.run("%equip_resource").stdout == "db: object\n"
    kernel.run("%equip_resource db=UNSET")
    assert "no resource 'db'" in kernel.attempt("%%agent\nexpect_resource('db')").error


def test_the_model_is_shown_with_its_price(kernel):
    assert kernel.run("%model").stdout == "mock: $1.00 in, $10.00 out, per million tokens\n"
    assert "$0.10 in, $0.50 out" in kernel.run("%model openai:gpt-6-luna  # cheap").stdout
    assert kernel.run("local = echo\n%model local").stdout.startswith("local:")
    assert "price unknown" in kernel.run("%model MockModel(price=None)").stdout


def test_a_model_typo_keeps_the_earlier_model(kernel):
    assert "Did you mean 'openai:gpt-6-luna'?" in kernel.attempt("%model gpt-6-luna").error
    assert kernel.run("%model").stdout.startswith("mock")


def test_the_kernels_cap_counts_what_is_spent_and_outlasts_a_reload(kernel):
    kernel.run(ASK)
    kernel.run("await ask()\ncap = get_ipython().meta.rejelly.account.spent[0] / 1e9 + 0.0004")
    cap = kernel.eval("round(cap, 6)")
    kernel.run(f"%budget ${cap}\nawait ask()")
    kernel.run(f"%reload_ext rejelly_nb\n%budget {cap}")
    result = kernel.attempt("await ask()")
    assert "on this kernel is reached" in result.error
    assert result.view["text/plain"].startswith("Over budget")
    assert "Cap on this kernel" in kernel.run("%budget").view["text/plain"]
    kernel.run("%budget off\nawait ask()")
    assert kernel.eval("len(echo.calls)") == "3"


@pytest.mark.parametrize("amount", ["5", "$5", "5.00"])
def test_amounts_may_be_spelled_in_several_ways(kernel, amount):
    assert kernel.run(f"%budget {amount}").stdout.startswith("Cap: $5.00.")


@pytest.mark.parametrize("amount", ["0,50", "1,000", "-1", "nan", "5 dollars"])
def test_an_unclear_amount_is_refused(kernel, amount):
    assert kernel.attempt(f"%budget {amount}").error.startswith("UsageError: %budget")


def test_the_cache_is_off_until_asked_and_keeps_repeats_apart(kernel):
    kernel.run(
        "import itertools\nrolls = itertools.count()\ndie = MockModel(lambda _: str(next(rolls)))"
    )
    kernel.run(ASK.replace("\n", " --model die\n", 1))
    roll = "[await ask(), await ask()]"
    assert [kernel.eval(roll), kernel.eval(roll)] == ["['0', '1']", "['2', '3']"]
    kernel.run("%cache on")
    assert [kernel.eval(roll), kernel.eval(roll)] == ["['4', '5']", "['4', '5']"]
    rows = kernel.eval("len(rj.usage_frame(history=True))")
    kernel.run("%cache clear")
    assert kernel.eval("len(rj.usage_frame(history=True))") == rows
    assert kernel.eval(roll) == "['6', '7']"


def test_one_setting_keeps_text_out_of_views_and_the_store(kernel):
    kernel.run(ASK)
    kernel.run("%config Rejelly.keep_text = False\n%cache on")
    result = kernel.run("_ = await ask('top' + 'private')")
    stored = b"".join(path.read_bytes() for path in (kernel.folder / ".rejelly").iterdir())
    shown = str(result.view) + str(kernel.run("%trace").view)
    kernel.run("from rejelly_nb.store import open_store")
    loaded = kernel.eval("str(open_store().load_run(rj.last_run().id).events)")
    assert "110 tokens" in shown and "topprivate" not in shown + loaded
    assert b"topprivate" not in stored


def test_views_can_be_turned_off(kernel):
    kernel.run(ASK)
    kernel.run("%config Rejelly.views = False")
    assert not kernel.run("await ask()").displays
    assert kernel.run("%trace").view["text/plain"].startswith("Done: ask")


def test_a_store_that_cannot_be_written_loses_no_answer(kernel):
    kernel.run(ASK)
    kernel.run(
        "import os\nhome = os.environ['REJELLY_HOME']\nos.environ['REJELLY_HOME'] = '/dev/null/x'"
    )
    result = kernel.run("[await ask('a'), await ask('b')]")
    kernel.run("os.environ['REJELLY_HOME'] = home")
    assert result.value == "['a', 'b']"
    assert len(result.stderr.strip().splitlines()) == 1
