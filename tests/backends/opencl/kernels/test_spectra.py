"""An audio classifier with a spectrum in front runs wholly on OpenCL."""

import numpy as np

import nndriver
from tests.formats.tflite.cases import COMPLEX
from tests.support.graphs import from_net
from tests.support.models import assert_agree, noise
from tests.support.nets import FLOAT, check_against_litert

FRAMES, WINDOW, HOP, LENGTH, BANDS = 6, 400, 160, 512, 8
SAMPLES, BINS = WINDOW + HOP * (FRAMES - 1), LENGTH // 2 + 1


def classifier(n):
    """It begins as TensorFlow's converter writes `tf.signal.stft`."""
    places = HOP * np.arange(FRAMES)[:, None] + np.arange(WINDOW)
    frames = n.op("GATHER", n.input((1, SAMPLES)), places, table="Gather", axis=1)
    frames = n.binary("MUL", frames, np.hanning(WINDOW))
    frames = n.op("PAD", frames, [[0, 0], [0, 0], [0, LENGTH - WINDOW]])
    bins = n.op("RFFT2D", n.op("EXPAND_DIMS", frames, -2), [1, LENGTH], to=COMPLEX)
    bins = n.op("SQUEEZE", bins, table="Squeeze", squeezeDims=[-2])
    magnitudes, filters = n.op("COMPLEX_ABS", bins, to=FLOAT), np.abs(noise((BANDS, BINS)))
    bands = n.op("FULLY_CONNECTED", magnitudes, filters, None, table="FullyConnected")
    image = n.op("RESHAPE", n.op("LOG", bands), [1, FRAMES, BANDS, 1])
    return n.conv(image, (4, 3, 3, 1))


def test_the_spectrum_is_one_kernel(opencl):
    prepared, _ = check_against_litert(opencl, classifier)
    _, timing = prepared.execute_timed([noise((1, SAMPLES))], kernels=True)
    first, _, _ = (each.name for each in timing.kernels)
    assert all(part in first for part in ("gather", "mul", "fourier", "complex_abs"))


def test_clips_can_be_rows_of_a_batch(reference):
    model, clips = from_net(classifier), noise((3, SAMPLES))
    rows = [reference.prepare(model).execute([clip[None]])[0] for clip in clips]
    together = reference.prepare(nndriver.with_batch(model, 3)).execute([clips])
    assert_agree(together, [np.concatenate(rows)])
