"""nbval runs these notebooks, and compares their plain-text output with what is saved."""

import pytest


def pytest_collectstart(collector):
    if collector.path.suffix == ".ipynb" and hasattr(collector, "skip_compare"):
        # HTML holds times and run ids, and stderr the first download's progress bar.
        collector.skip_compare += ("text/html", "stderr")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A notebook's kernel starts here, and must not write to the checkout's store."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            patch.setenv("REJELLY_HOME", str(item.config._tmp_path_factory.mktemp("store")))
        return (yield)
