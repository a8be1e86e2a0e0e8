"""Agents: making one, calling it, and running its generations."""
