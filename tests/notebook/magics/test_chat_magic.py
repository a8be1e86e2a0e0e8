import pytest

from tests.notebook.conftest import PRELUDE
from tests.support.kernel import start_kernel

SUPPORT = """\
%%agent support(message)
equip_instruction(message)
await prompt_agent()
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(SUPPORT)
    return kernel


def say(kernel, cell, text, line="support", **metadata):
    return kernel.run(f"%%chat {line}\n{text}", cellId=cell, **metadata)


def said(kernel, name="support"):
    return kernel.eval(f"c = %chat {name}\nprint(*[t.message for t in c.turns])") or (
        kernel.result.stdout.strip()
    )


def test_the_text_is_sent_as_typed_and_the_view_shows_the_answer(any_kernel):
    any_kernel.run(SUPPORT)
    say(any_kernel, "1", "Hi")
    text = "  >>> {x} {{ y }} $5\n%time **it**?"
    result = any_kernel.run(f"# a note\n%%chat support  # another\n{text}\n", cellId="2")
    assert result.value is None and "support · turn 2" in result.view["text/plain"]
    assert "<strong>it</strong>" in result.view["text/html"]
    sent = any_kernel.eval("[m['content'] for m in echo.calls[-1].messages]")
    assert sent == repr(["Hi", "Hi", text])


def test_a_cell_run_again_replaces_its_turn_and_drops_the_later_ones(kernel):
    for cell in "abcabc":
        say(kernel, cell, cell)
    assert said(kernel) == "a b c"
    say(kernel, "b", "edited")
    assert said(kernel) == "a edited"


def test_new_starts_afresh_and_run_all_twice_has_both_conversations_again(kernel):
    for cell in "abcd" * 2:
        say(kernel, cell, cell, "support --new" if cell == "c" else "support")
    assert kernel.eval("[len(call.messages) for call in echo.calls]") == str([1, 3] * 4)
    say(kernel, "b", "b")
    assert said(kernel) == "a b"


def test_a_deleted_cell_takes_its_turn_along(kernel):
    for cell in "abc":
        say(kernel, cell, cell)
    kernel.run("pass", deletedCells=["b"])
    assert said(kernel) == "a c"
    say(kernel, "b", "restored")
    assert said(kernel) == "a restored"


def test_a_cell_that_is_rewritten_as_python_takes_its_turn_along(kernel):
    for cell in "abc":
        say(kernel, cell, cell)
    kernel.run("total = 1", cellId="b")
    assert said(kernel) == "a c"
    say(kernel, "b", "back")
    assert said(kernel) == "a back"


def test_a_cell_that_now_talks_to_another_agent_takes_its_turn_along(kernel):
    kernel.run(SUPPORT.replace("support", "sales"))
    for cell in "ab":
        say(kernel, cell, cell)
    say(kernel, "a", "a", "sales")
    say(kernel, "b", "b")
    assert (said(kernel), said(kernel, "sales")) == ("b", "a")


def test_a_chat_that_was_put_aside_keeps_its_turns_when_its_cells_run_again(kernel):
    kernel.run("chat = first = support.chat()")
    say(kernel, "a", "a", "chat")
    kernel.run("chat = support.chat()")
    say(kernel, "a", "edited", "chat")
    assert (said(kernel, "first"), said(kernel, "chat")) == ("a", "edited")


def test_without_cell_ids_only_the_opening_message_starts_again(kernel):
    for text in ["Hi", "yes", "yes"] * 2:
        say(kernel, None, text)
    assert said(kernel) == "Hi yes yes"
    say(kernel, None, "Hi", attended=False)  # nbconvert runs each cell once
    assert said(kernel) == "Hi yes yes Hi"


def test_one_cell_may_send_several_messages(kernel):
    for _ in range(2):
        kernel.run("for t in 'ab': get_ipython().run_cell_magic('chat', 'support', t)", cellId="1")
    assert said(kernel) == "a b"


def test_an_agent_and_a_named_chat_follow_a_new_definition(kernel):
    kernel.run("chat = support.chat()\nawait chat('python')")
    say(kernel, "a", "a")
    kernel.run(SUPPORT.replace("(message)\nawait", "(message.upper())\nawait"))
    say(kernel, "b", "b", "support --out one")
    assert say(kernel, "c", "c", "chat --quiet").value == "'C'"
    assert (kernel.eval("one"), said(kernel), said(kernel, "chat")) == ("'B'", "a b", "python c")
    assert "> python\npython\n[turn 1 · 110 tokens" in kernel.eval("chat")


def test_a_rerun_that_is_interrupted_or_capped_leaves_the_conversation(kernel):
    for cell in "ab":
        say(kernel, cell, cell)
    assert "cap" in kernel.attempt("%%chat support --budget 0\nx", cellId="a").error
    kernel.run("echo.delay = 60")
    kernel.start("%%chat support --new\nslow", cellId="a")
    kernel.wait_for(lambda result: "turn 1" in result.live()[1])
    kernel.interrupt()
    assert "Stopped" in kernel.finish().error
    kernel.run("echo.delay = 0")
    say(kernel, "c", "c")
    assert said(kernel) == "a b c"


def test_an_overflow_says_how_to_get_the_chat(kernel):
    say(kernel, "a", "a")
    kernel.run(
        "echo.sequence(__import__('rejelly_nb.errors').errors.ContextOverflowError('Long.'))"
    )
    assert "`chat = %chat support`" in kernel.attempt("%%chat support\nb", cellId="b").error


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%chat\nHi", "name one agent or Chat"),
        ("%chat support Hello", "the message below it"),
        ("%%chat missing\nHi", "missing is not defined"),
        ("%%chat echo\nHi", "needs an agent or a Chat, and echo is <MockModel"),
        ("%%chat support --nwe\nHi", "Did you mean --new?"),
        ("%%chat support\n \n", "no message"),
        ("%%chat two\nHi", "missing a required argument: 'b'"),
    ],
)
def test_misuse_is_one_line(kernel, cell, words):
    kernel.run("%%agent two(a, b)\na")
    error = kernel.attempt(cell).error
    assert words in error and len(error.strip().splitlines()) == 1


def test_replay_repeats_a_turn_after_its_history_and_leaves_the_chat(kernel):
    for cell in "ab":
        say(kernel, cell, cell)
    kernel.run("%replay")
    assert kernel.eval("len(echo.calls)") == "2"
    kernel.run(SUPPORT.replace("equip_", "equip_system('New.')\nequip_"))
    kernel.run("%replay")
    assert (
        kernel.eval("[m['content'] for m in echo.calls[-1].messages]") == "['New.', 'a', 'a', 'b']"
    )
    assert said(kernel) == "a b"


def test_replay_serves_a_turn_that_was_taken_inside_another_run(kernel):
    kernel.run("chat = support.chat()\nawait chat('a')")
    kernel.run("%agent chat('b') --budget 1")
    assert kernel.run("%replay").value == "'b'"
    assert kernel.eval("len(echo.calls)") == "2"


def test_without_keep_text_no_message_is_stored_or_shown_in_a_view(kernel):
    kernel.run("%config Rejelly.keep_text = False")
    for cell in "ab":
        result = say(kernel, cell, "zebra")
    assert result.value == "'zebra'" and "zebra" not in str(result.displays)
    assert "zebra" not in str(kernel.run("c = %chat support\ndisplay(c)").view)
    assert not any(b"zebra" in path.read_bytes() for path in kernel.folder.glob(".rejelly/store*"))


def test_after_a_restart_turns_replay_from_the_store_and_the_cache_makes_run_all_free(tmp_path):
    ids = []
    for calls in "3", "0":
        with start_kernel(tmp_path) as kernel:
            kernel.run(PRELUDE + "%cache on")
            kernel.run(SUPPORT)
            for cell in "abc":
                say(kernel, cell, cell)
            ids.append(kernel.eval("rj.last_run().id").strip("'"))
            kernel.run(f"%replay {ids[0]}")
            assert kernel.eval("len(echo.calls)") == calls
            if calls == "0":
                stored = "__import__('rejelly_nb.tracing').tracing.load_run"
                sent = kernel.eval(f"len({stored}({ids[0]!r}).trace.find('turn')[0].messages)")
                assert sent == "5"
                kernel.run("%cache clear")
                say(kernel, "d", "d")
                kernel.run("last = rj.last_run().id\nget_ipython().meta.rejelly.recent.clear()")
                kernel.run("await support('x')")
                assert "no longer in the store" in kernel.attempt("%replay last").error


def test_the_store_and_a_saved_chat_grow_linearly_over_500_turns(tmp_path):
    with start_kernel(tmp_path) as kernel:
        kernel.run(PRELUDE + "%config Rejelly.views = False")
        kernel.run(SUPPORT)
        kernel.run("import os, sqlite3\nchat = support.chat()")
        sizes = []
        for _ in range(2):
            kernel.run("for _ in range(250): await chat(os.urandom(100).hex())")
            kernel.run("chat.save('chat.jsonl')\ndb = sqlite3.connect('.rejelly/store.sqlite')")
            pages = int(kernel.eval("db.execute('PRAGMA page_count').fetchone()[0]"))
            sizes.append((pages, (tmp_path / "chat.jsonl").stat().st_size))
        assert all(after < 2.1 * before for before, after in zip(*sizes, strict=True))
        shown = kernel.run("display(chat)").view["text/html"]
        assert len(shown) < 200_000 and "Turn 500" in shown and "chat.save(" in shown
