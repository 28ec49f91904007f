"""Runs Android's NNAPI test cases on a device. See docs/conformance.md."""
