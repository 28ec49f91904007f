"""Puts Android's NNAPI test cases to a device. See docs/conformance.md."""
