"""Running a text encoder on ONNX Runtime. Only the embedder's one thread uses this module."""

import json
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import onnxruntime
import tokenizers
from numpy.typing import NDArray

from rejelly_nb.core.forks import after_fork, set_aside
from rejelly_nb.errors import ModelConfigError
from rejelly_nb.models.local.download import Layout, fetch

_WEIGHTS = "onnx/model.onnx"
_POOLING = "1_Pooling/config.json"
_SETTINGS = ("tokenizer_config.json", "sentence_bert_config.json")
_LAYOUT = Layout("ONNX", _WEIGHTS, [f"{_WEIGHTS}*", "tokenizer.json", _POOLING, *_SETTINGS])
_USUAL_MOST_TOKENS = 512
_HIGHEST_MOST_TOKENS = 8_192  # memory grows with the square of a text's length
_TOKENS_AT_ONCE = 1_024  # with more, the work no longer fits in the processor's cache

_loaded: dict[str, "Encoder"] = {}


class Encoder:
    def __init__(self, folder: Path) -> None:
        settings = _read(folder / _SETTINGS[0]) | _read(folder / _SETTINGS[1])
        stated = settings.get("max_seq_length") or settings.get("model_max_length", 0)
        self.most_tokens = stated if 0 < stated <= _HIGHEST_MOST_TOKENS else _USUAL_MOST_TOKENS
        self._pooling = _read(folder / _POOLING)
        self._tokenizer = _tokenizer(folder / "tokenizer.json", self.most_tokens)
        options = onnxruntime.SessionOptions()
        # Threads that spin while they wait are far slower when the cores are shared.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights = folder / _WEIGHTS if (folder / _WEIGHTS).exists() else folder / "model.onnx"
        self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def encode(self, texts: Sequence[str], stop: Event) -> tuple[NDArray[np.float32], list[int]]:
        """A vector of length 1 for each text, and how many tokens of each were read."""
        tokens = [self._tokenizer.encode(text).ids for text in texts]
        lengths = list(map(len, tokens))
        vectors: dict[int, NDArray[np.float32]] = {}
        for group in _of_equal_length(lengths):
            if stop.is_set():
                raise CancelledError
            ids = np.array([tokens[position] for position in group], np.int64)
            vectors.update(zip(group, self._run(ids), strict=True))
        table = np.stack([vectors[position] for position in range(len(texts))])
        return table / np.linalg.norm(table, axis=1, keepdims=True), lengths

    def _run(self, ids: NDArray[np.int64]) -> Any:
        given = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        states = self._session.run(None, {name: given[name] for name in self._inputs})[0]
        if states.ndim == 2:  # the model pools its tokens itself
            return states
        if self._pooling.get("pooling_mode_cls_token"):
            return states[:, 0].copy()
        if self._pooling.get("pooling_mode_lasttoken"):
            return states[:, -1].copy()
        return states.mean(axis=1)


def _tokenizer(path: Path, most_tokens: int) -> Any:
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):  # before version 1, as Colab has it
        tokenizer.no_padding()
        tokenizer.enable_truncation(most_tokens)
        return tokenizer
    tokenizer.padding, tokenizer.truncation = None, tokenizers.Truncation(most_tokens)
    return tokenizer.compile()


def _of_equal_length(lengths: list[int]) -> Iterator[list[int]]:
    """Groups of positions. They need no padding, so no work is wasted on it."""
    by_length: dict[int, list[int]] = {}
    for position, length in enumerate(lengths):
        by_length.setdefault(length, []).append(position)
    for length, positions in by_length.items():
        size = max(1, _TOKENS_AT_ONCE // length)
        yield from (positions[start : start + size] for start in range(0, len(positions), size))


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


def load(source: str | Path, version: Mapping[str, Any], stop: Event) -> Encoder:
    """The latest model stays loaded."""
    if (key := f"{source} {version}") not in _loaded:
        folder = source if isinstance(source, Path) else fetch(source, stop, _LAYOUT)
        _loaded.clear()
        try:
            _loaded[key] = Encoder(folder)
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise ModelConfigError(
                f"{source} can't be loaded as an embedding model: {error!s:.300}\n"
                f"It needs tokenizer.json, and {_WEIGHTS} or model.onnx."
            ) from None
    return _loaded[key]


@after_fork
def _leave_the_parents_model() -> None:
    """Its threads don't survive a fork, so the child loads its own."""
    set_aside(_loaded.copy())
    _loaded.clear()
