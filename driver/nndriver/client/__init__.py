"""The Python client of a service, and its recovery when one goes."""
