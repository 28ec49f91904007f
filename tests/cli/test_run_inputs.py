"""What `run` makes of photos, video and sound. The models give their input back."""

import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

from nndriver.tools.inputs import features
from nndriver.tools.media.recordings import VideoWriter
from tests.support.jobs import echo, normalized, sampled_at, write_model, write_wav
from tests.support.models import refused
from tests.support.nets import FLOAT

PIXELS = np.uint8([[[255, 0, 0], [0, 255, 0], [0, 0, 255]], [[0, 0, 0], [51, 51, 51], [255] * 3]])
PHOTO = Image.fromarray(PIXELS)
BYTES = (np.uint8, 1 / 128, 128)


@pytest.fixture
def fed(command, tmp_path):
    """Gives what a model of that input received, and what `run` said."""

    def run(name, shape, *options, kind=FLOAT, metadata=None):
        model = write_model(tmp_path / "echo.tflite", echo(shape, kind), metadata)
        printed = command("run", model, "-i", name, "-o", "y.npy", "--kind", "raw", *options)
        return np.load("y.npy"), printed.out + printed.err

    PHOTO.save(tmp_path / "photo.png")
    return run


def turned(orientation, how):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return PHOTO.transpose(how), {"exif": exif}


HIDDEN = np.array(PHOTO.convert("RGBA"))
HIDDEN[1, 2] = 0  # The white pixel is black, and transparent.


@pytest.mark.parametrize(
    ("name", "image", "details"),
    [
        ("palette.png", PHOTO.quantize(), {}),
        ("palette.gif", PHOTO.quantize(), {}),
        ("alpha.png", Image.fromarray(HIDDEN), {}),
        ("ink.tif", PHOTO.convert("CMYK"), {}),
        ("lossless.webp", PHOTO, {"lossless": True}),
        ("sideways.png", *turned(6, Image.Transpose.ROTATE_90)),
        ("sideways.tif", *turned(8, Image.Transpose.ROTATE_270)),
        ("mirrored.png", *turned(2, Image.Transpose.FLIP_LEFT_RIGHT)),
    ],
)
def test_a_photo_as_it_is_saved_gives_the_clean_pixels(fed, name, image, details):
    image.save(name, **details)
    assert fed(name, (1, 2, 3, 3), kind=BYTES)[0].tolist() == [PIXELS.tolist()]


@pytest.mark.parametrize("name", ["deep.png", "deep.tif", "deep.pgm"])
def test_sixteen_bit_grey(fed, name):
    Image.fromarray(np.uint16([[0, 51, 255]] * 2) * 257).save(name)
    assert fed(name, (1, 2, 3, 3), kind=BYTES)[0][0, 0].tolist() == [[x] * 3 for x in (0, 51, 255)]


def test_cmyk_with_a_profile_that_is_not_of_ink_is_read_without_it(fed):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    PHOTO.convert("CMYK").save("ink.tif", icc_profile=profile)
    assert fed("ink.tif", (1, 2, 3, 3), kind=BYTES)[0].tolist() == [PIXELS.tolist()]


def test_a_large_jpeg_is_decoded_small_but_reported_and_drawn_whole(fed, command):
    image, details = turned(6, Image.Transpose.ROTATE_90)
    image.resize((1000, 1500), Image.Resampling.BICUBIC).save("large.jpg", **details)
    whole = Image.open("large.jpg").transpose(Image.Transpose.ROTATE_270)
    expected = np.asarray(whole.resize((32, 32), Image.Resampling.BILINEAR), int)
    assert np.abs(fed("large.jpg", (1, 32, 32, 3), kind=BYTES)[0] - expected).max() <= 2
    arguments = "-i", "large.jpg", "--kind", "mask", "-o", "out.jpg", "--json"
    report = command("run", "echo.tflite", *arguments).json()
    assert (report["width"], report["height"]) == Image.open("out.jpg").size == (1500, 1000)


def test_scaling_comes_from_an_option_then_the_metadata_then_a_default(fed):
    shape, mean, deviation = (1, 2, 3, 3), [120, 110, 100], [60, 50, 40]
    metadata = normalized(mean, deviation)
    values, said = fed("photo.png", shape, metadata=metadata)
    np.testing.assert_allclose(values[0], (PIXELS - np.array(mean)) / deviation, atol=1e-6)
    assert "from the model's metadata" in said
    assert np.array_equal(fed("photo.png", shape, "--mean", *mean, "--std", *deviation)[0], values)
    values, said = fed("photo.png", shape, "--pixel-range", 0, 1, metadata=metadata)
    assert np.array_equal(values[0], np.float32(PIXELS / 255)) and "from --pixel-range" in said
    assert "0 to 1 (assumed" in fed("photo.png", shape)[1]
    with refused("multiply by 255"):
        fed("photo.png", shape, "--mean", 0.5, 0.5, 0.4, "--std", 0.2, 0.2, 0.2)


def test_a_quantized_input_is_scaled_only_where_that_can_be_meant(fed):
    shape, mean = (1, 2, 3, 3), [130, 120, 110]
    values, _ = fed("photo.png", shape, kind=(np.int8, 0.018, 0), metadata=normalized(mean, [60]))
    assert np.array_equal(
        values[0], np.rint((PIXELS - np.array(mean)) / 60 / 0.018).clip(-128, 127)
    )
    for metadata in (normalized([127.5], [127.5]), normalized([0], [1])):
        assert np.array_equal(fed("photo.png", shape, kind=BYTES, metadata=metadata)[0][0], PIXELS)


@pytest.mark.parametrize("metadata", [np.uint8([255] * 40), normalized([0], [0])])
def test_damaged_metadata_is_named_and_ignored(fed, metadata):
    with pytest.warns(match="metadata is ignored"):
        assert fed("photo.png", (1, 2, 3, 3), metadata=metadata)[0].max() == 1


def test_other_layouts_and_proportions(fed):
    first = fed("photo.png", (1, 3, 4, 6), kind=BYTES)[0]
    assert np.array_equal(
        first.transpose(0, 2, 3, 1), fed("photo.png", (1, 4, 6, 3), kind=BYTES)[0]
    )
    padded = fed("photo.png", (1, 4, 3, 3), "--resize", "pad", kind=BYTES)[0][0]
    assert np.array_equal(padded, np.pad(PIXELS, ((1, 1), (0, 0), (0, 0))))
    cropped = fed("photo.png", (1, 2, 1, 3), "--resize", "crop", kind=BYTES)[0][0]
    assert np.array_equal(cropped, PIXELS[:, 1:2])


def tone(rate, seconds=0.5):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)


@pytest.mark.parametrize(
    ("rate", "width", "gains"),
    [
        (8000, 2, [1]),
        (44100, 2, [1.5, 0.5]),
        (48000, 3, [1] * 6),
        (22050, None, [1]),
        (8000, 1, [1]),
    ],
)
def test_a_wav_as_it_is_saved_gives_the_clean_waveform(fed, tmp_path, rate, width, gains):
    write_wav(tmp_path / "tone.WAV", np.outer(tone(rate), gains), rate, width)
    values, said = fed("tone.WAV", (1, 1000), metadata=sampled_at(8000))
    assert values.shape == (4, 1000) and "8000 Hz (from the model's metadata)" in said
    # A resampler rings at both ends.
    assert np.abs(values.ravel() - tone(8000))[40:-40].max() <= (2**-8 if width == 1 else 5e-4)


def test_windows_of_sound(fed, tmp_path):
    write_wav(tmp_path / "ramp.wav", ramp := np.arange(5000) / 2**15)
    values, said = fed("ramp.wav", (1, 2000))
    assert np.array_equal(values.ravel(), np.pad(ramp, (0, 1000))) and "16000 Hz (assumed" in said
    starts = fed("ramp.wav", (1, 2000), "--hop", 1000 / 16000)[0][:, 0] * 2**15
    assert starts.tolist() == [0, 1000, 2000, 3000]
    with refused("name it with --features"):
        fed("ramp.wav", (1, 7))
    with refused("mfcc does not fit"):
        fed("ramp.wav", (1, 7), "--features", "mfcc")


@pytest.mark.parametrize(
    ("shape", "name", "windows"),
    [
        ((1, 49, 10, 1), "mfcc", 1),
        ((1, 490), "mfcc-40ms", 1),
        ((1, 640), "log-mel", 6),
        ((1, 3, 40), "micro", 32),
        ((1, 1, 257), "spectrum", 122),
    ],
)
def test_features_are_guessed_from_the_shape_and_named(fed, tmp_path, shape, name, windows):
    write_wav(tmp_path / "tone.wav", tone(16000, 1))
    values, said = fed("tone.wav", shape)
    assert values.shape == (windows, *shape[1:]) and f"--features {name}, a guess" in said


def test_features_have_their_textbook_values():
    silence = features.mfcc(np.zeros(16000), 16000, 0.03, 10, 1e-6)
    np.testing.assert_allclose(silence[0], [np.log(1e-6) * np.sqrt(80), *[0] * 9], atol=1e-9)
    # 440 Hz is 6.6 of the 45.25 mels up to 8 kHz, which 129 steps divide.
    assert features.log_mel(tone(16000), 16000)[5].argmax() == round(6.6 / 45.25 * 129) - 1


def test_state_passes_from_window_to_window_but_not_from_file_to_file(command, tmp_path):
    def summing(n):
        return n.binary("ADD", n.input((1, 2000)), n.input((1, 2000)))

    (tmp_path / "sounds").mkdir()
    for name in "ab":
        write_wav(tmp_path / "sounds" / f"{name}.wav", np.full(6000, 0.25))
    command("run", write_model(tmp_path / "sum.tflite", summing), "-i", "sounds", "-o", "y.npy")
    assert np.load("y.npy")[:, 0].tolist() == [0.25, 0.5, 0.75] * 2


def test_a_video_is_turned_upright_and_gives_a_row_for_each_frame(fed, tmp_path):
    with av.open("turned.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=32, height=16)
        stream.set_display_rotation(90)
        for level in (100, 200):
            pixels = np.zeros((16, 32, 3), np.uint8)
            pixels[:, 16:] = level
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())
    values, said = fed("turned.mp4", (1, 32, 16, 3), kind=BYTES)
    np.testing.assert_allclose(values[:, [4, 28], 8, 0], [[100, 0], [200, 0]], atol=4)
    assert "0.100 s" in said


@pytest.mark.parametrize("name", ["a.wav", "a.mp4"])
def test_without_the_extra_the_error_says_how_to_install_it(fed, tmp_path, monkeypatch, name):
    (tmp_path / name).touch()
    monkeypatch.setitem(sys.modules, "av", None)
    with refused(r"needs av. Install it with: pip install 'nndriver\[media\]'"):
        fed(name, (1, 2000) if name == "a.wav" else (1, 2, 3, 3))


def test_a_drawn_video_has_every_frame(fed, command, tmp_path):
    video = VideoWriter(tmp_path / "in.mkv", (31, 20), Fraction(5))
    for _ in range(3):
        video.add(PHOTO.resize((31, 20)))
    video.close()
    fed("photo.png", (1, 8, 8, 3))
    command("run", "echo.tflite", "-i", "in.mkv", "--kind", "mask", "-o", "out.mp4")
    with av.open("out.mp4") as drawn:
        assert [(x.time, x.width) for x in drawn.decode()] == [(0, 32), (0.2, 32), (0.4, 32)]
