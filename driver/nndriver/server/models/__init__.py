"""The models that a worker has: in memory, on disk and by name."""
