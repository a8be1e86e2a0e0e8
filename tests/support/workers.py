"""A pytest plugin: the whole suite runs on several workers, and chosen tests in one process."""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_xdist_auto_num_workers(config):
    return 0 if config.args_source is pytest.Config.ArgsSource.ARGS else None
