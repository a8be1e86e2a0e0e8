"""The view of a run's trace."""
