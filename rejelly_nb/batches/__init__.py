"""Sending the requests of a job's rows through a provider's batch API."""
