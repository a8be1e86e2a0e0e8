import inspect

import pytest

from rejelly_nb import custom_span, instrument, run_with
from tests.core.support import events


class Client:
    name = "client"

    def get(self, key):
        return {"private": "value"}[key]

    async def fetch(self, key):
        with custom_span("inside"):
            return self.get(key)

    def deferred(self, key):
        return self.fetch(key)

    def other(self):
        return "untraced"


OPS = ["get", "fetch", "deferred"]


async def test_each_listed_method_is_one_span_and_stays_sync_or_async():
    db = instrument(Client(), name="db", ops=OPS)
    async with run_with() as run:
        values = [db.get("private"), await db.fetch("private"), await db.deferred("private")]
        assert (db.other(), db.name) == ("untraced", "client")
    assert values == ["value"] * 3
    assert isinstance(db, Client)
    assert [inspect.iscoroutinefunction(getattr(db, op)) for op in OPS] == [False, True, False]
    spans = [(span.name, span.status, len(span.children)) for span in run.trace.children]
    assert spans == [("db.get", "ok", 0), ("db.fetch", "ok", 1), ("db.deferred", "ok", 1)]
    assert "private" not in repr(run.events)


@pytest.mark.parametrize("op", OPS)
async def test_a_failure_is_raised_and_ends_the_span_once(op):
    async with run_with():
        with pytest.raises(KeyError):
            await getattr(instrument(Client(), ops=op), op)("missing")
    assert [event.data["status"] for event in events("instrument:op:end")] == ["error"]


async def test_derive_picks_the_attributes_and_its_failure_is_a_warning(caplog):
    async with run_with() as run:
        instrument(Client(), ops=OPS, derive=lambda op: {op.args[0]: op.result}).get("private")
        assert instrument(Client(), ops=OPS, derive=lambda op: 1 / 0).get("private") == "value"
    assert [span.attributes for span in run.trace.children] == [{"private": "value"}, {}]
    assert "derive failed" in caplog.text


@pytest.mark.parametrize("op", OPS)
async def test_a_call_that_raises_keeps_the_attributes_of_its_arguments(op, caplog):
    def derive(call):
        return {"key": call.args[0], "failed": call.error is not None}

    async with run_with() as run:
        for each in (derive, lambda call: {"size": len(call.result)}):
            with pytest.raises(KeyError):
                await getattr(instrument(Client(), ops=op, derive=each), op)("missing")
    attributes = [span.attributes for span in run.trace.children]
    assert attributes == [{"key": "missing", "failed": True}, {}]
    assert not caplog.text
