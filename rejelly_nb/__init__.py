"""Prototype LLM agents in Jupyter, see what they did, and learn what they cost.

Start with `%load_ext rejelly_nb`, or `from rejelly_nb import create_agent`.
"""

import lazy_loader

from rejelly_nb._wiring import load_ipython_extension, unload_ipython_extension  # noqa: F401

# The public names are in `__init__.pyi`. Each loads its module, and its libraries, on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
