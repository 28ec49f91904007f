"""`nndriver demo`."""

from nndriver.cli import common


def demo(compute: common.Compute = None) -> None:
    """Start a service, and run an operation list and a small trained .tflite through it."""
    from nndriver.cli import demonstration

    demonstration.show(compute)
