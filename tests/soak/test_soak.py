"""A small share of `make soak`, and its rule."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.soak.client import KINDS, check
from tests.soak.growth import DESCRIPTORS, MEGABYTES, Trend


def test_a_short_soak(opencl):
    options = ["--requests", "6000", "--compute", "opencl,reference"]
    command = [sys.executable, "-m", "tests.soak", *options]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    counts = {words[1]: words[0] for words in map(str.split, done.stdout.splitlines()) if words[1:]}
    assert all(int(counts[kind]) > 0 for kind in KINDS), done.stdout


@pytest.mark.parametrize(
    ("measure", "start", "leak", "is_flat"),
    [
        (MEGABYTES, 300, 0, True),
        (MEGABYTES, 300, 15, False),
        (DESCRIPTORS, 500, 0, True),
        (DESCRIPTORS, 500, 40, False),
    ],
)
def test_the_rule_forgives_a_warm_up_and_noise_but_no_leak(measure, start, leak, is_flat):
    shares, noise = np.arange(400) / 400, np.random.default_rng(0).normal(0, 3, 400)
    values = start * np.minimum(shares * 5, 1) + leak * shares + noise
    samples = [(int(share * 4), value) for share, value in zip(shares, values, strict=True)]
    assert Trend.of(measure, samples).is_flat(clients=16) == is_flat


@pytest.mark.parametrize("output", [np.float32([1, 3]), np.float32([[1, 2]]), np.float64([1, 2])])
def test_a_wrong_value_shape_or_type_is_noticed(output):
    with pytest.raises(AssertionError):
        check([output], np.float32([1, 2]))
