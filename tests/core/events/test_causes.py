import pytest

from rejelly_nb import create_agent, last_run
from rejelly_nb.store.redact import privacy


async def failed_with(error, cause=None):
    @create_agent
    async def fail():
        raise error from cause

    with pytest.raises(type(error)):
        await fail()
    return last_run()


async def test_the_trace_and_the_view_keep_an_errors_cause():
    run = await failed_with(RuntimeError("x"), TypeError("bad"))
    assert (run.trace.error, run.trace.causes) == ("RuntimeError: x", ["TypeError: bad"])
    assert "Caused by TypeError: bad" in run._repr_mimebundle_()["text/html"]


async def test_without_text_only_the_types_are_kept(monkeypatch):
    monkeypatch.setattr(privacy, "keep_text", False)
    run = await failed_with(RuntimeError("x"), TypeError("private"))
    html = run._repr_mimebundle_()["text/html"]
    assert "Caused by TypeError" in html and "private" not in html


async def test_an_error_that_was_being_handled_is_a_cause_unless_it_is_suppressed():
    @create_agent
    async def fail(hide):
        try:
            {}["key"]
        except KeyError:
            if hide:
                raise ValueError from None
            int("text")

    for hide, causes in [(False, ["KeyError: 'key'"]), (True, [])]:
        with pytest.raises(ValueError):
            await fail(hide)
        assert last_run().trace.causes == causes


async def test_the_members_of_a_group_are_causes_and_a_cycle_ends():
    first, second = ValueError("a"), KeyError("b")
    first.__cause__, second.__cause__ = second, first
    run = await failed_with(ExceptionGroup("both", [first, second]))
    assert run.trace.causes == ["ValueError: a", "KeyError: 'b'"]
