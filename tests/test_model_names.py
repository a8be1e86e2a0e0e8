"""What users copy from us names no model that OpenAI has shut down, or has said that it will."""

import inspect
import re
from pathlib import Path

import pytest
from anthropic.resources.messages.messages import DEPRECATED_MODELS
from genai_prices import data_snapshot
from openai.types.shared import chat_model

from rejelly_nb.models.presets import PRESETS
from rejelly_nb.models.suggestions import CURRENT_MODELS

ROOT = Path(__file__).parent.parent
ANY_NAME = re.compile(r"\b((?:gpt-|chatgpt-|codex-|o\d\b)[\w.-]*)(?<!\.)")
# The package may know a retired model's quirks. It must not suggest that model.
SUGGESTED_NAME = re.compile(r"""(?:openai:|Model\(["'])([\w.-]+)(?<!\.)""")
PLACES = {
    "README.md": ANY_NAME,
    "docs/*.md": ANY_NAME,
    "notebooks/*.ipynb": ANY_NAME,
    "labextension/src/**/*.ts": ANY_NAME,
    "rejelly_nb/**/*.py": SUGGESTED_NAME,
}


@pytest.fixture(scope="module")
def retired():
    _, _, notice = inspect.getsource(chat_model).partition("Deprecated values:")
    names = set(re.findall(r'"([\w.-]+)"', notice))
    assert "gpt-5-mini" in names, "The openai package no longer lists its shutdowns there."
    return names


@pytest.mark.parametrize("place", PLACES)
def test_no_retired_model_is_named(place, retired):
    named = {
        (name, path.name)
        for path in ROOT.glob(place)
        for name in PLACES[place].findall(path.read_text("utf-8"))
    }
    assert named
    assert not {(name, file) for name, file in named if name in retired}


@pytest.mark.parametrize("provider", CURRENT_MODELS)
def test_the_models_that_tab_offers_are_priced_and_not_retired(provider, retired):
    prices = data_snapshot.get_snapshot()
    for name in CURRENT_MODELS[provider]:
        _, listed = prices.find_provider_model(name, None, PRESETS[provider].catalog, None)
        assert not listed.deprecated, name
        assert name.rpartition("/")[2] not in {*retired, *DEPRECATED_MODELS}
