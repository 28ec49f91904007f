"""Outputs of each kind, built so that they hold known results."""

import numpy as np
import pytest
from PIL import Image

import nndriver
from nndriver.formats.metadata import Metadata, read_metadata
from nndriver.interface import TensorInfo
from nndriver.tools.inputs.pixels import PixelEncoder
from nndriver.tools.inputs.preprocessing import Preprocessing, Resize
from nndriver.tools.inputs.samples import Sample
from nndriver.tools.media.images import Photo
from nndriver.tools.results.canvas import Canvas, colour_of
from nndriver.tools.results.reader import ResultReader
from nndriver.tools.results.result import Reading
from tests.support.jobs import echo, flatbuffer, write_model

PHOTO = Image.new("RGB", (400, 200))
CELLS = 16 * 16 + 8 * 8 + 4 * 4  # Of YOLO, in a frame of 128 by 128.


def read(*outputs, resize=Resize.STRETCH, **choices):
    info = TensorInfo("", np.dtype(np.float32), (1, 128, 128, 3), 0, 0)
    row, view = PixelEncoder(info, Preprocessing(resize=resize), Metadata()).encode(Photo.of(PHOTO))
    reader = ResultReader([info], [info] * len(outputs), Reading(**choices))
    return reader, reader.read([*map(np.asarray, outputs)], Sample("", [row], view))


def ssd(box=(0.25, 0.5, 0.75, 1.0), index=1.0):
    return [[box, (0, 0, 1, 1)]], [[index, 0]], [[0.9, 0.3]], [2.0]


def detections(*outputs, **choices):
    found = read(*outputs, **choices)[1].fields()["detections"]
    return [(each["label"] or each["index"], each["box"]) for each in found]


@pytest.mark.parametrize(
    ("resize", "box"),
    [
        (Resize.STRETCH, [200, 50, 400, 150]),
        (Resize.PAD, [200, 0, 400, 200]),
        (Resize.CROP, [200, 50, 300, 150]),
    ],
)
def test_a_box_is_placed_and_drawn_in_the_photo_s_pixels(resize, box):
    assert detections(*ssd(), resize=resize) == [(1, box)]
    picture = read(*ssd(), resize=resize)[1].draw(Canvas(PHOTO))
    assert picture.getpixel((200, 100)) == colour_of(1) and picture.getpixel((210, 100)) == (
        0,
        0,
        0,
    )


def test_an_ssd_s_labels_may_start_with_the_background():
    for names in (["cat", "dog"], ["???", "cat", "dog"]):
        assert detections(*ssd(), label_sets=[dict(enumerate(names))])[0][0] == "dog"
    assert len(detections(*ssd(), threshold=0.2)) == 2
    assert len(detections(*ssd(), metadata=Metadata(min_score=0.2))) == 2


def test_yolo_keeps_overlapping_boxes_only_of_different_classes():
    table = np.zeros((1, 6, CELLS))
    table[0, :, :3] = np.transpose([[64, 64, 64, 64, *x] for x in ((0.9, 0), (0.8, 0), (0, 0.7))])
    assert detections(table) == [(0, [100, 50, 300, 150]), (1, [100, 50, 300, 150])]
    assert "--kind yolo or --kind yolox" in read(table.transpose(0, 2, 1))[0].doubt


def test_anchors_on_grids():
    offsets, logits = np.zeros((1, 896, 6)), np.full((1, 896, 1), -9.0)
    at = 512 + 6 * (8 * 3 + 5)  # Row 3 and column 5 of the second grid, whose centre is (88, 56).
    offsets[0, at], logits[0, at] = (8, 8, 32, 64, -24, 8), 9
    for outputs in ((offsets, logits), (logits, offsets)):
        (found,) = read(*outputs)[1].fields()["detections"]
        assert (found["box"], found["keypoints"]) == ([250, 50, 350, 150], [[200, 100]])
    assert "give them with --anchors" in read(offsets[:, 1:], logits[:, 1:])[0].doubt


def test_anchors_from_a_file_or_from_the_metadata(tmp_path):
    anchors = np.float32([[0.5, 0.5, 0.25, 0.5]])
    outputs = [[[0, 10, 0, 5 * np.log(2)]]], [[[-9.0, 9.0]]]
    expected = [(1, [200, 50, 400, 150])]
    assert detections(*outputs, anchors=anchors) == expected
    decoding = dict(zip(range(6, 12), [*np.float32([10, 10, 5, 5]), *[np.True_] * 2], strict=True))
    detector = flatbuffer({1: {0: {0: [dict(enumerate(anchors[0]))]}}, 2: decoding})
    subgraph = {9: [{0: "DETECTOR_METADATA", 1: detector}]}
    model = nndriver.Model.load(write_model(tmp_path / "m.tflite", echo((1,)), subgraph))
    assert detections(*outputs, metadata=read_metadata(model, pytest.fail)) == expected


def right_quarter(value, dtype=float):
    values = np.zeros((1, 16, 16), dtype)
    values[..., 12:] = value
    return values


@pytest.mark.parametrize(
    "output",
    [
        right_quarter(1, np.int64),
        right_quarter(0.9)[..., None],
        np.stack([right_quarter(-5), right_quarter(7) - 1], -1),
        np.stack([right_quarter(-5), right_quarter(7) - 1], 1),
    ],
    ids=["classes", "probabilities", "logits", "channels first"],
)
def test_masks(output):
    _, result = read(output)
    fields, picture = result.fields(), result.draw(Canvas(PHOTO))
    assert [(x["index"], x["share"]) for x in fields["segments"]] == [(0, 0.75), (1, 0.25)]
    assert fields["mask"] == {"width": 16, "height": 16, "runs": [[0, 12], [1, 4]] * 16}
    assert any(picture.getpixel((350, 150))) and not any(picture.getpixel((250, 150)))
    padded = read(output, resize=Resize.PAD)[1]
    assert padded.fields()["mask"]["height"] == 8
    assert result.agreement(padded) == {"same_pixels": 1}


def test_a_map_of_any_numbers_may_be_a_depth():
    assert "--kind mask or --kind image" in read(right_quarter(40)[..., None])[0].doubt


def places(result):
    return [(each["x"], each["y"]) for each in result.fields()["landmarks"]]


def test_landmarks():
    flat = np.tile([32.0, 96, 16], 21)[None]
    _, result = read(flat, [[0.0]], squashed=[False, False])
    assert result.fields() == {"presence": 0.5, "landmarks": [{"x": 100, "y": 150, "z": 50}] * 21}
    assert result.draw(Canvas(PHOTO)).getpixel((100, 150)) == colour_of(0)
    assert "nothing there" in read(flat, [[0.25]], squashed=[False, True])[1].summary()
    assert "--kind landmarks or --kind classes" in read(flat)[0].doubt
    assert places(read(np.tile([0.75, 0.25, 0.9], (1, 1, 17, 1)))[1]) == [(100, 150)] * 17
    body = np.tile([32.0, 96, 0, 9, 9], 39)[None], [[1.0]], np.zeros((1, 117))
    assert places(read(*body)[1]) == [(100, 150)] * 39
    heat, offsets = np.zeros((1, 9, 9, 17)), np.zeros((1, 9, 9, 34))
    heat[0, 6, 1], offsets[0, 6, 1, 17:] = 5, 16
    assert places(read(heat, offsets)[1]) == [(100, 150)] * 17


def test_scores_are_not_taken_for_landmarks():
    logits = np.random.default_rng(0).normal(0, 3, (1, 1000))
    for scores in (logits, np.exp(logits) / np.exp(logits).sum()):
        assert read(scores)[1].fields()["classes"][0]["index"] == logits.argmax()
    assert read([[0.75]], label_sets=[{0: "cat", 1: "dog"}])[1].summary() == "dog: 0.75; cat: 0.25"


def test_boxes_agree_by_class_and_overlap():
    first = read(*ssd())[1]
    others = ssd((0.25, 0.55, 0.75, 1)), ssd((0.25, 0, 0.75, 0.6)), ssd(index=2.0)
    assert [first.agreement(read(*x)[1])["same_boxes"] for x in others] == [1, 0, 0]


def test_a_label_that_the_font_lacks_is_drawn_as_its_number():
    assert Canvas(PHOTO).name(3, "café") == "cafe"
    with pytest.warns(match="--font"):
        assert Canvas(PHOTO).name(3, "猫") == "class 3"
