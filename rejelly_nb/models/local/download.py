"""Getting a model's files from Hugging Face, once."""

from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import are_progress_bars_disabled  # type: ignore[attr-defined]
from tqdm import tqdm

from rejelly_nb.errors import ModelConfigError


class Layout(NamedTuple):
    """Which files of a repository a model needs, as patterns."""

    format: str
    weights: str
    files: list[str]
    left_out: list[str] | None = None


# Subfolders hold other formats of the same model.
_CHAT = Layout("safetensors", "*.safetensors", ["*.safetensors", "*.json", "*.jinja"], ["*/*"])


def fetch(repo: str, stop: Event, layout: Layout = _CHAT) -> Path:
    """The folder of a repository. One that is in the cache needs no network."""
    try:
        return _cached(repo, layout) or _download(repo, layout, stop)
    except (OSError, HFValidationError) as error:
        raise ModelConfigError(
            f"{repo!r} is not a folder, and could not be downloaded from Hugging Face: "
            f"{_reason(error):.300}\nCheck the name, which reads "
            "owner/model, and the network. A private or gated model needs `hf auth login`."
        ) from None


def _reason(error: BaseException) -> str:
    """The first line of the error's cause, without the Hub's long advice about its cache."""
    return str(error.__cause__ or error).strip().partition("\n")[0]


def _cached(repo: str, layout: Layout) -> Path | None:
    with suppress(LocalEntryNotFoundError):
        folder = Path(_snapshot(repo, layout, local_files_only=True))
        if any(folder.glob(layout.weights)) and (folder / "tokenizer.json").exists():
            return folder
    return None


def _download(repo: str, layout: Layout, stop: Event) -> Path:
    """Download file by file, since `snapshot_download` draws three bars and can't be stopped."""
    files = _snapshot(repo, layout, dry_run=True, tqdm_class=_bar(stop))
    names: list[str] = [file.filename for file in files]
    if not (weights := [name for name in names if Path(name).match(layout.weights)]):
        raise ModelConfigError(f"{repo} has no {layout.format} weights, which a local model needs.")
    # The weights go last, since `_cached` takes them as the sign of a finished download.
    for name in sorted(names, key=weights.__contains__):
        label = f"Downloading {repo}" if name in weights else None
        path = hf_hub_download(repo, name, tqdm_class=_bar(stop, label))
    return Path(path).parents[name.count("/")]


def _snapshot(repo: str, layout: Layout, **options: Any) -> Any:
    return snapshot_download(
        repo, allow_patterns=layout.files, ignore_patterns=layout.left_out, **options
    )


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
