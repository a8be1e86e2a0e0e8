"""For your own tests: a scripted model, and a switch that forbids real ones."""

from rejelly_nb.testing.mock_model import MockModel, calls_tool, forbid_real_models, streams

__all__ = ["MockModel", "calls_tool", "forbid_real_models", "streams"]
