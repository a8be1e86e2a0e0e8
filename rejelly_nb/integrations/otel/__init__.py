"""Runs as OpenTelemetry spans, under the GenAI semantic conventions."""

from importlib.util import find_spec

from rejelly_nb.errors import MissingExtraError

if not (find_spec("opentelemetry") and find_spec("opentelemetry.trace")):
    raise MissingExtraError("OpenTelemetry", "otel")

from rejelly_nb.integrations.otel.bridge import enable_otel

__all__ = ["enable_otel"]
