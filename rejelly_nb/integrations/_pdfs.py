"""A PDF among the results of another library's tool."""

from rejelly_nb.core.llm.content import Part, to_part
from rejelly_nb.core.llm.pdfs import UNNAMED, read_pdf
from rejelly_nb.errors import InvalidContentError


def pdf_or_note(data: bytes, name: str | None) -> Part:
    """One that can't be sent becomes a note that says why, so the rest of the result still goes."""
    try:
        return to_part(read_pdf(data, name or UNNAMED))
    except InvalidContentError as error:
        return to_part(f"[Left out: {error}]")
