"""Runs plans on an OpenCL device: its memory, transfers and launches."""
