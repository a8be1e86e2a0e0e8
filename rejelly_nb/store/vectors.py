"""Embeddings that are kept for reuse, as rows of `replies` that hold bytes instead of JSON."""

from collections.abc import Iterable, Sequence

from rejelly_nb.store.database import Statement, StoreFile
from rejelly_nb.store.redact import privacy

MOST_KEYS = 500  # of one look-up; older versions of SQLite take under 1,000 parameters


class StoredVectors:
    """The vectors of one model, by the digest of their text."""

    def __init__(self, file: StoreFile, model_digest: str) -> None:
        self._file, self._salt = file, f"vector:{model_digest[:16]}"
        self.place = file, self._salt

    def find(self, keys: Sequence[str]) -> dict[str, bytes]:
        query = (
            "SELECT key, entry FROM replies WHERE salt = ? AND typeof(entry) = 'blob'"
            f" AND key IN ({', '.join('?' * len(keys))})"
        )
        return dict(self._file.read(query, self._salt, *keys))

    def statements(self, entries: Iterable[tuple[str, bytes]]) -> list[Statement]:
        """A text can be largely rebuilt from its vector, so vectors are kept only if text is."""
        if not privacy.keep_text:
            return []
        query = "REPLACE INTO replies VALUES (?, ?, '', ?)"
        return [(query, (self._salt, key, entry)) for key, entry in entries]
