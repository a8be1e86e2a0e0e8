"""JupyterLab takes seconds to start and to load, so the files share one server and one page."""

from shutil import rmtree

import pytest
from playwright.sync_api import expect

from tests.support.lab import Lab, start_browser, start_server

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    """It can't last the session, as Playwright's event loop would block the async tests."""
    with start_browser() as browser:
        yield browser


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="package")
def shared_lab(browser, folder):
    with start_server(folder) as url:
        lab = Lab(browser, url)
        lab.load()
        yield lab


@pytest.fixture(scope="module")
def empty_lab(shared_lab, folder):
    """The page with nothing open, no kernel and no store."""
    yield shared_lab
    shared_lab.close_all()
    rmtree(folder / ".rejelly", ignore_errors=True)
    assert not shared_lab.outside
