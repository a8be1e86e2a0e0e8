"""For your own tests: a scripted model, recorded runs, and a switch that forbids real ones."""

from rejelly_nb.testing.mock_model import MockModel, calls_tool, forbid_real_models, streams
from rejelly_nb.testing.recordings import assert_replays

__all__ = ["MockModel", "assert_replays", "calls_tool", "forbid_real_models", "streams"]
