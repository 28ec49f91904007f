"""Label files, as people save them."""

import json
import zipfile

import pytest

from nndriver.formats.labels import embedded_labels, parse_labels, read_labels
from tests.support.models import refused

NAMES = ["zéro", "one", "two", "three", "four", "five", "six", "seven", "eight", "9 or so"]
LEGACY = {
    "cp1252": ["café", "crème brûlée", "œuf", "señal"],
    "gbk": ["猫", "狗", "自行车", "红绿灯"],
    "shift_jis": ["ねこ", "いぬ", "自転車", "信号機"],
    "iso2022_jp": ["ねこ", "いぬ", "自転車", "信号機"],
}


@pytest.fixture
def read(tmp_path):
    def labels_and_warnings(content, encoding=None):
        (path := tmp_path / "labels.txt").write_bytes(content)
        warned = []
        return read_labels(path, warned.append, encoding), warned

    return labels_and_warnings


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES).encode(),
        ("\r\n".join(NAMES) + "\r\n\r\n").encode("utf-8-sig"),
        "\r".join(NAMES).encode("utf-16"),
        "\n".join(NAMES).encode("utf-16-be"),
        "\n".join(NAMES).encode("utf-32"),
        "".join(f"{i}  {name} \n" for i, name in enumerate(NAMES)).encode(),
        "".join(f"{i}:{name}\n\n" for i, name in enumerate(NAMES)).encode(),
        json.dumps(NAMES).encode(),
        json.dumps(dict(enumerate(NAMES))).encode(),
    ],
)
def test_unicode_files_are_read_without_a_guess(read, content):
    assert read(content) == (dict(enumerate(NAMES)), [])


def test_labels_that_only_look_numbered():
    assert parse_labels("20 km/h\n30 km/h") == {0: "20 km/h", 1: "30 km/h"}
    assert parse_labels("0\n1\n2") == {0: "0", 1: "1", 2: "2"}


@pytest.mark.parametrize(("encoding", "names"), LEGACY.items())
def test_another_encoding_is_named_or_its_guess_is_announced(read, encoding, names):
    content = "\r\n".join(names).encode(encoding)
    assert read(content, encoding) == (dict(enumerate(names)), [])
    _, (warning,) = read(content)
    assert "is a guess" in warning and "--labels-encoding" in warning


def test_a_byte_order_mark_wins_over_the_option(read):
    assert read("café".encode("utf-8-sig"), "cp1252") == ({0: "café"}, [])


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("klingon", "no text encoding"), ("zlib", "no text encoding"), ("ascii", "not in ascii")],
)
def test_a_wrong_encoding_is_refused(read, encoding, cause):
    with refused(cause):
        read("café".encode("cp1252"), encoding)


def test_a_bad_list_in_a_model_is_named_and_the_others_are_read(tmp_path):
    with zipfile.ZipFile(model := tmp_path / "model.tflite", "w") as archive:
        archive.writestr("empty.txt", "")
        archive.writestr("labels.txt", "猫\n狗".encode("gbk"))
    warned = []
    assert embedded_labels(model, warned.append, "gbk") == [{0: "猫", 1: "狗"}]
    assert warned == [f"empty.txt in {model} is ignored: it has no labels"]
