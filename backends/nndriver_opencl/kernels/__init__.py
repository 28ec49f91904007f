"""Writes OpenCL C for a group of fused nodes. It is a pure function of shapes and types."""
