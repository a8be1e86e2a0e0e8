"""Runs, and the state that the code inside them shares."""
