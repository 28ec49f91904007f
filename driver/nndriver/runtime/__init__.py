"""The public path of the backend contract."""
