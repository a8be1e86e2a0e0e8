"""What a model is sent and what it sends back, whoever provides it."""

import lazy_loader

# `content` loads the converters through here, when it first meets a value that is not text.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
