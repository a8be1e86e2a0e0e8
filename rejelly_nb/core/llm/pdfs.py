"""PDFs: checking that one opens, and counting its pages, which bound what it costs."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from threading import RLock

from rejelly_nb.core.forks import hold_across_forks
from rejelly_nb.errors import InvalidContentError

MAX_PDF_BYTES = 50 * 2**20
MAX_PDF_PAGES = 1_000
UNNAMED = "document.pdf"
_SPLIT = "Split it, as with pypdf.PdfWriter, and send the pages that the model needs."

_reading = RLock()
hold_across_forks(_reading)


@dataclass(frozen=True, slots=True)
class Pdf:
    name: str
    pages: int
    data: bytes


def begins_as_pdf(data: bytes) -> bool:
    return data.startswith(b"%PDF-")


def read_pdf(data: bytes, name: str = UNNAMED) -> Pdf:
    if len(data) > MAX_PDF_BYTES:
        raise InvalidContentError(
            f"{name} has {len(data) / 2**20:,.1f} MB, and a PDF may have {MAX_PDF_BYTES >> 20}. "
            f"{_SPLIT}"
        )
    if not (pages := _count_pages(data, name)):
        raise InvalidContentError(f"{name} has no pages. Get or export it again.")
    if pages > MAX_PDF_PAGES:
        raise InvalidContentError(
            f"{name} has {pages:,} pages, and a PDF may have {MAX_PDF_PAGES:,}. {_SPLIT}"
        )
    return Pdf(name, pages, data)


def _count_pages(data: bytes, name: str) -> int:
    pypdf = import_module("pypdf")
    try:
        with _without_warnings():
            return len(pypdf.PdfReader(io.BytesIO(data)).pages)
    except pypdf.errors.FileNotDecryptedError:
        raise InvalidContentError(
            f"{name} needs a password, so a model can't open it. Send a copy that has none."
        ) from None
    except Exception as error:  # a damaged file makes pypdf raise errors of many built-in types
        raise InvalidContentError(
            f"{name} can't be read as a PDF ({error!s:.200}). Get or export it again."
        ) from None


@contextmanager
def _without_warnings() -> Iterator[None]:
    """pypdf logs each small flaw that it gets round, and many everyday PDFs have dozens."""
    logger = logging.getLogger("pypdf")
    with _reading:
        level = logger.level
        logger.setLevel(logging.CRITICAL)
        try:
            yield
        finally:
            logger.setLevel(level)
