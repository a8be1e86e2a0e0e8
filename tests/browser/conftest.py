import pytest

from tests.support.lab import start_browser


@pytest.fixture(scope="module")
def browser():
    with start_browser() as browser:
        yield browser
