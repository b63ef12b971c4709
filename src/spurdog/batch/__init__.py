"""Batch jobs: a file of requests in, and a file of results out, in a run that can be resumed."""
