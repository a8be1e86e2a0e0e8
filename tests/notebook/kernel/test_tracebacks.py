import pytest

SECRET = "%equip_scope api_key='sk-' + 'live-77c1d2e3f4'"
LEAK = "%%agent leak(n)\nraise ValueError(f'{n}: \\x1b[2J' + expect_scope()['api_key'])"
GROUP = (
    "async with asyncio.TaskGroup() as group:\n    for n in range(9): group.create_task(leak(n))"
)


@pytest.mark.parametrize(
    "cell",
    [
        "await leak(1)",
        GROUP,
        f"%%agent\n{GROUP}",
        "try:\n    await leak(1)\nexcept ValueError as error:\n    raise KeyError('k') from error",
    ],
    ids=["plain", "group in the cell", "group in a body", "wrapped"],
)
def test_a_failure_shows_the_users_line_and_no_runtime_secret_or_escape(kernel, cell):
    kernel.run(SECRET)
    kernel.run(LEAK)
    result = kernel.attempt(cell)
    [saved] = [m["content"] for m in result.messages if m["msg_type"] == "error"]
    assert "raise ValueError(" in result.error and "[2J••••••" in result.error
    assert "rejelly_nb" not in result.error and "\x1b" not in result.error
    assert "77c1d2e3f4" not in str(saved) + result.stderr + kernel.run("%tb").error


def test_the_debugger_gets_the_error_itself(kernel):
    kernel.attempt("%%agent\nraise KeyError('k')")
    assert kernel.eval("__import__('sys').last_value is rj.last_run().error") == "True"


def test_an_error_of_the_users_own_is_left_to_ipython(kernel):
    error = kernel.attempt("import json\ntry:\n    json.loads('')\nfinally:\n    1 / 0").error
    assert "During handling of the above exception" in error


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("await forever()", "nested more than 50 deep"),
        ("reborn()", "raise max_reborns"),
        ("def deeper():\n    with custom_span('s'):\n        deeper()\ndeeper()", "RecursionError"),
    ],
    ids=["agents", "reborn", "spans"],
)
def test_a_runaway_ends_in_a_short_error_and_a_view(kernel, body, advice):
    kernel.run(f"%%agent forever()\n{body}")
    result = kernel.attempt("%agent forever()")
    assert advice in result.error and len(result.error.splitlines()) < 120
    assert result.view["text/plain"].startswith("Failed: forever")
