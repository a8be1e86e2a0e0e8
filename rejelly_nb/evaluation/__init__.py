"""Judging a job before it is paid for: `estimate` and `compare`."""
