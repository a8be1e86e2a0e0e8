import shutil

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from rejelly_nb import embed, last_run
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models import LocalModel, OpenAIModel, Price

TEXTS = ["My parcel never arrived.", "I was charged twice.", "The app crashes on start."]


async def test_it_finds_the_text_with_the_same_meaning_for_nothing():
    vectors = await embed(TEXTS, "local", budget=0)
    usage = last_run().usage
    assert (vectors.shape, vectors.dtype) == ((3, 384), np.float32)
    assert (usage.cost_usd, usage.estimated, usage.total_tokens) == (0, 0, 22)
    assert (vectors @ await embed("a double payment")).argmax() == 1


async def test_a_price_is_booked():
    await embed(TEXTS, LocalModel(price=Price(input=1, output=0)), reuse=False)
    assert last_run().usage.cost_usd == 22 / 1_000_000


async def test_a_vector_does_not_depend_on_its_neighbours():
    together = await embed([*TEXTS, "word " * 100], reuse=False)
    assert np.allclose(together[0], await embed(TEXTS[0], reuse=False), atol=1e-6)


@pytest.mark.xdist_group("ollama")
async def test_a_real_server_gives_the_same_vectors_and_counts(ollama_url, mini):
    served = await embed(TEXTS, OpenAIModel(f"ollama:{mini}", base_url=ollama_url), budget=0.01)
    usage = last_run().usage
    assert (usage.cost_usd, usage.estimated, usage.total_tokens) == (0, 0, 22)
    assert np.allclose(served, await embed(TEXTS), atol=0.01)


async def test_a_folder_is_loaded_with_its_own_pooling_and_length(tmp_path, caplog):
    for name in ("onnx/model.onnx", "tokenizer.json"):
        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), tmp_path)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    short, long, longer = await embed([TEXTS[0], "a " * 20, "a " * 30], f"local:{tmp_path}")
    assert 0.2 < short @ await embed(TEXTS[0]) < 0.9
    assert np.allclose(long, longer)
    assert "reads only the first 16 tokens" in caplog.text


async def test_a_folder_with_no_model_says_what_it_needs(tmp_path):
    with pytest.raises(ModelConfigError, match=r"needs tokenizer\.json"):
        await embed("a", f"local:{tmp_path}")
