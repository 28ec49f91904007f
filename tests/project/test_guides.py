"""The guides' code, as the pages have it."""

import re
from pathlib import Path

import numpy as np

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver_reference import ReferenceBackend

GUIDES = Path(__file__).parents[2] / "docs/guides"


def test_the_smallest_backend_takes_its_operation():
    (source,) = re.findall(
        r"```python\n(.*?)```", (GUIDES / "write-a-backend.md").read_text(), re.S
    )
    exec(source, names := {})
    device = LocalDevice({"negation": names["NegationBackend"](), "reference": ReferenceBackend()})
    model = nndriver.Model.load(Path(nndriver.__file__).parent / "demo/negated_rsqrt.json")
    prepared = device.prepare(model)
    assert prepared.placement == ["reference", "negation"]
    np.testing.assert_allclose(prepared.execute([np.float32([4, 16])])[0], [-0.5, -0.25])
