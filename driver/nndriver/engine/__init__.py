"""Runs compiled models: requests, the device's queue, batching and state."""
