"""The kernels for boxes and integer LSTMs stay inside their buffers, on illegal boxes too."""

import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

import nndriver
from nndriver.engine.device import LocalDevice
from tests.backends.opencl.kernels.test_detection import keypoints, several_classes
from tests.backends.opencl.kernels.test_oclgrind import pytestmark
from tests.backends.opencl.kernels.under_oclgrind import Exposed
from tests.formats.tflite.integer_lstms import integer_lstm
from tests.operators.single import Given, single
from tests.operators.test_quantized_lstm import EVERYTHING, warmed
from tests.operators.test_regions import CHAINS, ILLEGAL, chained
from tests.support.nets import built

__all__ = ["pytestmark"]


def test_no_stray_access(tmp_path):
    log = tmp_path / "oclgrind.log"
    subprocess.run(
        ["oclgrind", "--data-races", "--log", log, sys.executable, "-m", __name__],
        cwd=Path(__file__).parents[2],
        check=True,
    )
    assert log.read_text()[:3000] == ""


def main():
    backend = Exposed()
    assert "Oclgrind" in backend.device
    device = LocalDevice({"opencl": backend})
    for model, arrays in (*(chained(*chain) for chain in CHAINS), warmed(EVERYTHING)):
        device.prepare(model).execute(arrays)
    nets = [partial(integer_lstm, dtype=each, width=5) for each in (np.int8, np.int16)]
    for content, arrays in map(built, nets):
        device.prepare(nndriver.Model.from_tflite(content)).execute(arrays)
    for model, arrays in (several_classes(), keypoints()):
        device.prepare(model).execute(arrays)
    for operands, faults in ILLEGAL.values():
        for box, batch in (*faults, ([6, 4, 6.005, 4.003], 1), ([-1e30, 0, 1e30, 0], 2**31 - 1)):
            model, arrays = single(*operands(Given([box]), [batch]))
            with suppress(nndriver.DriverError):
                device.prepare(model).execute(arrays)


if __name__ == "__main__":
    main()
