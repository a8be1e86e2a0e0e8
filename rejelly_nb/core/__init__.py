"""The agent runtime. It knows nothing of notebooks, pandas or HTTP."""
