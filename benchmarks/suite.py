"""Inputs for the models of a manifest, and how close to LiteRT's reference kernels they must be.

The bound is 1e-4 for floats and 3 steps for quantized outputs, or twice the widest gap between
LiteRT's own kernel sets, as the manifest records it, where that is larger. The tests use it too.
"""

import json

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from nndriver.cli.files import read_inputs

SPEED_MODELS = (
    "face_detection_short_range",
    "face_detection_full_range_sparse",
    "face_landmark",
    "hand_landmark_lite",
    "selfie_segmentation",
    "mobilenet_v1_025_224_float32",
    "mobilenet_v2_224_uint8",
    "mobilenet_v2_224_int8",
    "ssd_mobilenet_v1_coco_uint8",
    "deeplabv3_mnv2_dm05_uint8",
)
BOX_SELECTION = "TFLITE_DETECTION_POSTPROCESS"


def read_manifest(folder):
    entries = json.loads((folder / "manifest.json").read_text())["models"]
    return {entry["file"].removesuffix(".tflite"): entry for entry in entries}


def takes_photos(wanted):
    return len(wanted) == 1 and len(wanted[0].shape) == 4 and wanted[0].shape[3] == 3


def photo_inputs(entry, path, wanted):
    return read_inputs([path], wanted, entry.get("float_input_range", (0, 1)))


def random_inputs(entry, seed, tensors=None):
    random, arrays = np.random.default_rng(seed), []
    for tensor in tensors or entry["inputs"]:
        dtype, shape = np.dtype(tensor["dtype"]), tensor["shape"]
        if dtype.kind == "f":
            values = random.uniform(*entry["float_input_range"], shape)
        elif dtype.itemsize <= 2:
            values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = random.integers(0, 100, shape)
        arrays.append(values.astype(dtype))
    return arrays


def judge_for(entry):
    only_xnnpack = entry["resolvers"]["ref"] != "ok"
    return OpResolverType.AUTO if only_xnnpack else OpResolverType.BUILTIN_REF


def assert_within_bounds(entry, outputs, expected):
    disagreement = entry.get("disagreement", {})
    for position, (output, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape), f"output {position}"
        gaps = [runs[position] for pair in disagreement.values() for runs in pair.values()]
        gap = output.astype(np.float64) - wanted
        if wanted.dtype.kind == "f":
            measure, least = "rel_l2", 1e-4
            error = np.linalg.norm(gap) / max(np.linalg.norm(wanted), 1e-30)
        elif wanted.dtype.itemsize <= 2:
            measure, least, error = "max_steps", 3, np.abs(gap).max()
        else:
            measure, least, error = "mismatch_fraction", 0, np.mean(gap != 0)
        bound = max(least, 2 * max((each[measure] for each in gaps), default=0))
        assert error <= bound, f"output {position}: {measure} is {error:.3g}, above {bound:.3g}"


def assert_same_strong_detections(outputs, expected):
    """The manifest's bound says nothing here, since weak detections swap places."""
    strong = expected[2] > 0.55
    np.testing.assert_array_equal(outputs[1][strong], expected[1][strong])
    for position in (0, 2):
        np.testing.assert_allclose(outputs[position][strong], expected[position][strong], atol=0.03)
