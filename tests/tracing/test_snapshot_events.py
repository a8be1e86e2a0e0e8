import random

import pytest

from rejelly_nb import errors, run_with
from rejelly_nb.testing import MockModel
from rejelly_nb.tracing import restore_snapshot
from tests.core.support import asker


@pytest.fixture
async def run():
    async with run_with(MockModel("ok")), run_with() as inner:
        for text in "abc":
            await asker(text)
    return inner


@pytest.mark.parametrize("anchor", ["before", "after"])
@pytest.mark.parametrize("kind", ["runWith", "agent", "turn", "model:call"])
def test_the_order_of_the_events_does_not_matter(run, kind, anchor):
    span = run.trace.find(kind)[-1]
    shuffled = random.Random(1).sample(run.events, len(run.events))
    assert restore_snapshot(shuffled, span.id, anchor) == restore_snapshot(run, span.id, anchor)
    assert restore_snapshot(shuffled) == restore_snapshot(run)


def test_nothing_comes_after_a_span_that_never_ended(run):
    turn = run.trace.find("turn")[-1]
    events = run.events[: run.events.index(turn.opening) + 1]
    with pytest.raises(errors.SnapshotError, match="never ended"):
        restore_snapshot(events, turn.id)
    assert len(restore_snapshot(events, turn.id, "before")["entries"]) == 2
