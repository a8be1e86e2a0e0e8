"""The hooks that a handler calls, each in the file named after it."""
