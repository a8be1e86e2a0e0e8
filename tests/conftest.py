import os

import pytest
from hypothesis import settings

from rejelly_nb.store import open_store

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

CHOICES_OF_MODEL = ("REJELLY_MODEL", "OPENAI_BASE_URL", "ANTHROPIC_BASE_URL")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the developer's store, default model or keys."""
    monkeypatch.setenv("REJELLY_HOME", str(tmp_path / ".rejelly"))
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name in CHOICES_OF_MODEL:
            monkeypatch.delenv(name)
    store = open_store()
    yield
    store.file.close()  # or else a worker would keep thousands of files open
