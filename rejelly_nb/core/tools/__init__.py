"""What a tool is: its name, its description and its parameters."""
