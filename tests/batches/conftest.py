import pytest

from rejelly_nb.batches import batch, waves
from tests.support.batch_server import anthropic, openai, provider  # noqa: F401


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(batch, "SHORTEST_POLL_SECONDS", 0.01)
    monkeypatch.setattr(batch, "SECONDS_TO_APPEAR", 0.05)
    monkeypatch.setattr(waves, "QUIET_SECONDS", 0.02)
