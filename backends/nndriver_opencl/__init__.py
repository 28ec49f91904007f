"""Generated, fused OpenCL kernels."""

from nndriver_opencl.backend import OpenCLBackend

__all__ = ["OpenCLBackend"]
