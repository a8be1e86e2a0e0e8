"""The events that a run reports, and the spans that they form."""
