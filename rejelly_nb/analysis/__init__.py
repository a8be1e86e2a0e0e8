"""Usage and traces as DataFrames and plots."""
