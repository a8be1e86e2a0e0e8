from rejelly_nb.core.llm.content import plain_text, refuse_coroutine
from rejelly_nb.core.runtime.context import open_draft
from rejelly_nb.errors import InvalidContentError


def equip_system(text: str) -> None:
    """Add to the system prompt. Several calls are joined in order.

    equip_system("You sort support tickets.")
    """
    draft = open_draft("equip_system")
    if not isinstance(text, str):
        refuse_coroutine(text)
        raise InvalidContentError(
            f"equip_system takes text, not {type(text).__name__}. "
            "Use equip_instruction for images and PDFs."
        )
    draft.systems.append(plain_text(text))
