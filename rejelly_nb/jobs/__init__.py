"""An agent over many rows, under one cap, in a way that can be resumed."""
