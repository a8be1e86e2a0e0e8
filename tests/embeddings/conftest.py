import json
from base64 import b64encode

import numpy as np
import pytest

from tests.support.openai_server import OpenAIServer, Raw


def as_json(reply):
    return Raw([json.dumps(reply).encode()], content_type="application/json")


def vector_of(text):
    return [len(text), sum(text.encode()), 1]


def vectors_of(texts):
    return np.array(list(map(vector_of, texts)), np.float32)


def embeddings(request):
    """A word is a token, and the items come last first."""
    texts = request.body["input"]
    encoded = [b64encode(vector.tobytes()).decode() for vector in vectors_of(texts)]
    data = [{"index": index, "embedding": each} for index, each in enumerate(encoded)]
    tokens = sum(len(text.split()) for text in texts)
    return as_json({"data": data[::-1], "usage": {"prompt_tokens": tokens}})


@pytest.fixture
def server():
    with OpenAIServer(default=embeddings) as running:
        yield running
