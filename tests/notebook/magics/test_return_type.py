import pytest


@pytest.mark.parametrize(
    ("promised", "value"),
    [
        ("int", "'4'"),
        ("str", "None"),
        ("list[int]", "[1, 'two']"),
        ("dict[str, int]", "{'a': 'b'}"),
        ("tuple[int, str]", "(1, 2)"),
        ("Literal['yes', 'no']", "'Yes.'"),
        ("BaseModel | None", "'text'"),
    ],
)
def test_a_value_of_another_type_is_an_error(kernel, promised, value):
    kernel.run(f"%%agent f() -> {promised}\n{value}")
    error = kernel.attempt("await f()").error
    assert "ReturnTypeError" in error and f"returned {value}" in error


@pytest.mark.parametrize(
    ("promised", "value"),
    [
        ("int", "np.int64(4)"),
        ("float", "4"),
        ("bool", "np.True_"),
        ("Literal['a']", "np.str_('a')"),
        ("np.ndarray", "np.zeros(2)"),
        ("tuple[int, ...] | None", "(1, 2, 3)"),
        ("typing.Any", "'text'"),
        ("typing.Callable[[int], int]", "abs"),
        ("typing.TypedDict('Row', {'a': int})", "{'a': 1}"),
        ("'Later'", "1"),
    ],
)
def test_a_value_that_fits_is_returned_as_it_is(kernel, promised, value):
    kernel.run("import typing, numpy as np")
    kernel.run(f"%%agent f() -> {promised}\n{value}")
    assert kernel.eval("await f()") == kernel.eval(value)


def test_the_advice_for_a_prompt_without_its_type_works(kernel):
    cell = "%%agent f() -> int\nequip_instruction('4')\nawait prompt_agent({})"
    kernel.run(cell.format(""))
    assert "`await prompt_agent(int)`" in kernel.attempt("await f()").error
    kernel.run(cell.format("int"))
    assert kernel.eval("await f()") == "4"


def test_reborn_and_a_class_whose_cell_ran_again_are_no_mismatch(kernel):
    kernel.run(definition := "class Answer(BaseModel):\n    n: int")
    kernel.run("%%agent f(n=0) -> Answer\nAnswer(n=n) if n else reborn(n=1)")
    kernel.run(definition)
    assert kernel.eval("await f()") == "Answer(n=1)"
