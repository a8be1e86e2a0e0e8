"""The method of `agree=`: a student, the rounds that teach it, and its audit. It knows no agent."""
