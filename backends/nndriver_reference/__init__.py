"""The NumPy reference: written to be obviously right, and the judge of the other backends."""

from nndriver_reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
