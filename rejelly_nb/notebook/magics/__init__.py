"""The magics. Their docstrings are what `?` shows."""
