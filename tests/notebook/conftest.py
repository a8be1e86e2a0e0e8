import os
import subprocess
import sys

import pytest

from tests.support.kernel import start_kernel
from tests.support.programs import require_program

PRELUDE = """\
%load_ext rejelly_nb
import asyncio, time
from typing import Literal
from pydantic import BaseModel
import rejelly_nb as rj
from rejelly_nb.models import Price, Usage
from rejelly_nb.testing import MockModel, calls_tool, streams
echo = MockModel(lambda call: call.input, usage=Usage(100, 10), price=Price(1, 10))
%model echo
"""
RESET = """\
%unload_ext rejelly_nb
del get_ipython().meta["rejelly"]
__import__("gc").freeze()  # or the reset would scan every object, which takes longer than a test
%reset -f
"""


@pytest.fixture(scope="session")
def ipykernel_6(tmp_path_factory):
    """Variables that put ipykernel 6 ahead of the installed one."""
    target = tmp_path_factory.mktemp("ipykernel6")
    install = [require_program("uv"), "pip", "install", "-q", "--python", sys.executable]
    packages = ["--no-deps", "--target", target, "ipykernel>=6.29,<7", "nest-asyncio"]
    subprocess.run([*install, *packages], check=True)
    paths = filter(None, [str(target), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture(scope="session")
def shared_kernel_6(ipykernel_6, tmp_path_factory):
    with start_kernel(tmp_path_factory.mktemp("kernel"), **ipykernel_6) as kernel:
        yield kernel


def _fresh(kernel):
    kernel.run(PRELUDE)
    yield kernel
    kernel.run(RESET)


@pytest.fixture
def kernel(shared_kernel):
    """A kernel with a clean namespace, and a default model that repeats what it is told."""
    yield from _fresh(shared_kernel)


@pytest.fixture(params=["6", "7"], ids="ipykernel{}".format)
def any_kernel(request):
    kernel = request.getfixturevalue("shared_kernel_6" if request.param == "6" else "shared_kernel")
    kernel.version = kernel.eval("__import__('ipykernel').version_info[0]")
    if kernel.version != request.param:
        pytest.skip(f"ipykernel {kernel.version} is installed")
    yield from _fresh(kernel)
