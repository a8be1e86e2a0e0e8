from hypothesis import given
from hypothesis import strategies as st

from rejelly_nb import record_tool_usage, run_with
from rejelly_nb.core.budget.totals import UsageStats
from tests.models.helpers import rows


def tool_record(name, cost):
    with run_with() as run:
        record_tool_usage(name, costs={"nano_usd": cost})
    return rows(run)[0]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 9), st.integers(1, 50))))
def test_a_copy_keeps_the_totals_and_items_of_its_moment(batches):
    usage, expected, copies = UsageStats(), {}, []
    for name, cost, times in batches:
        record = tool_record(name, cost)
        for _ in range(times):
            usage.add(record)
        expected[name] = expected.get(name, 0) + cost * times
        copies.append((usage.copy(), dict(expected)))
        usage.copy().add(tool_record("only in a copy", 1))
    for copy, then in copies:
        assert {item.name: item.nano_usd for item in copy.items} == then
        assert copy.nano_usd == UsageStats.total_of(copy.items).nano_usd == sum(then.values())
