from functools import partial

import pytest

from rejelly_nb import create_agent
from rejelly_nb.testing import MockModel


@pytest.fixture
def model():
    return MockModel("ok")


@pytest.fixture
def agent(model):
    """`create_agent`, with the test's model."""
    return partial(create_agent, model=model)
