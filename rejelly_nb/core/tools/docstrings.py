"""A tool's description and those of its parameters, read from its docstring."""

import inspect
import re
from functools import lru_cache

import docstring_parser

_INDENTED = r"(?:\n*+[ \t]++.*+\n)*+"
_PARAMETER_SECTIONS = re.compile(
    rf"""^(?:
        (?:Args|Arguments|Parameters|Params):[ \t]*\n {_INDENTED}                  # Google
      | (?:Other[ ])?(?:Args|Arguments|Parameters|Params)[ \t]*\n -+[ \t]*\n       # NumPy
        (?:\n*+ [\w*, ]++ (?::.*)? \n (?!-) {_INDENTED})*
      | [:@](?:param|parameter|arg|argument|key|keyword|type)[ ].*\n {_INDENTED}   # Sphinx, Epydoc
    )\n*""",
    re.MULTILINE | re.VERBOSE,
)


@lru_cache(maxsize=1024)
def read_docstring(doc: str | None) -> tuple[str, dict[str, str | None]]:
    """Split a docstring into what it says of each parameter, and all the rest."""
    text = inspect.cleandoc(doc or "")
    parsed = docstring_parser.parse(doc or "")
    described = {param.arg_name: param.description for param in parsed.params}
    if not described:
        return text, {}
    # The parser drops sections that it doesn't know, such as "Note:", so we work on the text.
    return _PARAMETER_SECTIONS.sub("", f"{text}\n").strip(), described
