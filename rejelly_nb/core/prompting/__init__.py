"""The prompt loop: turns, validation and tool calls."""
