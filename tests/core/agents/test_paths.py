from pathlib import Path

import pytest

from rejelly_nb import create_agent, equip_instruction, prompt_agent
from rejelly_nb.errors import InvalidContentError
from rejelly_nb.testing import MockModel


def reader(annotation):
    async def read(document):
        equip_instruction(document)
        return await prompt_agent()

    read.__annotations__["document"] = annotation
    return create_agent(read, model=MockModel(lambda call: call.input))


@pytest.fixture
def name(tmp_path):
    (tmp_path / "notes.txt").write_text("We open at nine.")
    return str(tmp_path / "notes.txt")


@pytest.mark.parametrize("annotation", [Path, Path | None, "Path", "pathlib.Path | None"])
async def test_a_name_given_for_a_path_sends_the_file(annotation, name):
    assert "We open at nine." in await reader(annotation)(name)


@pytest.mark.parametrize("annotation", [list[Path], "list[Path]"])
async def test_names_given_for_a_list_of_paths_send_the_files(annotation, name):
    assert (await reader(annotation)([name, Path(name)])).count("We open at nine.") == 2


@pytest.mark.parametrize("annotation", [str, str | Path, "str | Path", "the Path of a file"])
async def test_text_stays_text_where_the_parameter_may_take_it(annotation, name):
    assert await reader(annotation)(name) == name


async def test_the_name_of_a_missing_file_is_refused(name):
    with pytest.raises(InvalidContentError, match=r"notes\.txt\.gone"):
        await reader(Path)(f"{name}.gone")
