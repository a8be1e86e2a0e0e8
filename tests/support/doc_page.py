"""A script that runs the ```python blocks of one page, in the current folder."""

import gc
import re
import sys
import textwrap
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def run_blocks(page):
    config = Config({"HistoryManager": {"enabled": False}})
    shell = InteractiveShell.instance(config=config, colors="nocolor")
    text = page.read_text("utf-8")
    for block in BLOCK.finditer(text):
        if not shell.run_cell(textwrap.dedent(block[2]), store_history=True).success:
            line = text.count("\n", 0, block.start()) + 1
            sys.exit(f"The block at {page.name}:{line} failed.")


if __name__ == "__main__":
    gc.set_threshold(100_000)  # most of a page's time goes on imports, which leave little garbage
    run_blocks(Path(sys.argv[1]))
