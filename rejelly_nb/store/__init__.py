"""What outlasts a run: the usage ledger, traces and reusable replies."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
