"""Getting a model's files from Hugging Face, once."""

from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
from tqdm import tqdm

from rejelly_nb.errors import ModelConfigError

_WEIGHTS = "*.safetensors"
_FILES = [_WEIGHTS, "*.json", "*.jinja"]
_SUBFOLDERS = ["*/*"]  # other formats of the same model


def fetch(repo: str, stop: Event) -> Path:
    """The folder of a repository. One that is in the cache needs no network."""
    try:
        return _cached(repo) or _download(repo, stop)
    except (OSError, HFValidationError) as error:
        raise ModelConfigError(
            f"{repo!r} is not a folder, and could not be downloaded from Hugging Face: "
            f"{_reason(error):.300}\nCheck the name, which reads "
            "owner/model, and the network. A private or gated model needs `hf auth login`."
        ) from None


def _reason(error: BaseException) -> str:
    """The first line of the error's cause, without the Hub's long advice about its cache."""
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _cached(repo: str) -> Path | None:
    with suppress(LocalEntryNotFoundError):
        folder = Path(_snapshot(repo, local_files_only=True))
        if any(folder.glob(_WEIGHTS)) and (folder / "tokenizer.json").exists():
            return folder
    return None


def _download(repo: str, stop: Event) -> Path:
    """Download file by file, since `snapshot_download` draws three bars and can't be stopped."""
    names = [file.filename for file in _snapshot(repo, dry_run=True, tqdm_class=_bar(stop))]
    if not any(Path(name).match(_WEIGHTS) for name in names):
        raise ModelConfigError(f"{repo} has no safetensors weights, which a local model needs.")
    for name in names:
        label = f"Downloading {repo}" if Path(name).match(_WEIGHTS) else None
        path = hf_hub_download(repo, name, tqdm_class=_bar(stop, label))
    return Path(path).parent


def _snapshot(repo: str, **options: Any) -> Any:
    return snapshot_download(repo, allow_patterns=_FILES, ignore_patterns=_SUBFOLDERS, **options)


def _bar(stop: Event, label: str | None = None) -> Any:
    """A bar that shows only with a label. It is text, as a widget is lost in a saved notebook."""
    hidden = label is None or are_progress_bars_disabled()

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.update(desc=label, disable=hidden)
            super().__init__(*args, **options)

        def update(self, n: float = 1) -> bool | None:
            if stop.is_set():
                raise CancelledError
            return super().update(n)

    return Bar
