from typing import Any

from rejelly_nb.core.llm.content import to_content
from rejelly_nb.core.runtime.context import open_draft


def equip_instruction(content: Any) -> None:
    """Add to the task: text, or a list of texts, images, figures and small DataFrames.

    equip_instruction(["Is this trend rising?", figure])
    """
    open_draft("equip_instruction").instructions.append(to_content(content))
