"""Turns a model into an executable: support, placement, partition and plans."""
