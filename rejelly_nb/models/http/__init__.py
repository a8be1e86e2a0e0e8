"""Reaching a model server, whichever API it speaks."""
