"""Runs requests that would wait for one another as the rows of one batch."""
