"""A pytest plugin: the whole suite runs on several workers, and chosen tests in one process."""

import gc
import os
import sys

import pytest

# The suite starts Python over a hundred times, and uv installs no bytecode. Where none may be
# written, as in many containers, each of those processes would compile pandas and IPython anew.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# The workers fill the cores already, so more threads would only spin while they wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """One worker more than there are cores, as many tests wait for a kernel or a server."""
    cores = yield
    return 0 if config.args_source is pytest.Config.ArgsSource.ARGS else cores + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lives to the end, so the garbage collector need not scan it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker, so a notebook's cells run in order and a kernel starts once."""
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
