"""Label files, as people save them."""

import json
import zipfile

import pytest

from nndriver.formats.label_forms import parse_labels
from nndriver.formats.labels import embedded_labels, read_labels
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


@pytest.mark.parametrize(
    "text",
    [
        'cafe\u0301\n"tench,\xa0Tinca"\ndog',
        "café\n\ntench, Tinca\n\ndog\n",
        "café\r\r\ntench, Tinca\r\r\ndog",
        '# classes\n0,café,\n1,"tench, Tinca",\n2,dog,\n,,',
        "Animals\n0 café\n1 tench, Tinca\n2 dog",
        "2;dog\n0;café\n1;tench, Tinca",
        'index,mid,display_name\n0,/m/1,café\n1,/m/2,"tench, Tinca"\n2,/m/3,dog',
        "sep=;\nName;ID\ndog;2.0\ncafé;0\ntench, Tinca;1\n;",
        '// exported\n{"0": "café", "1": "tench, Tinca", "2": " dog",}',
        '{"0": ["n1", "café"], "1": ["n2", "tench, Tinca"], "2": ["n3", "dog"]}',
        '{"dog": 2, "café": 0, "tench, Tinca": 1}',
        '{"stride": 32, "names": {"0": "café", "1": "tench, Tinca", "2": "dog"}}',
        "{0: 'café',\n 1: 'tench, Tinca',\n 2: 'dog'}",
        "path: data\nnames:\n  0: café\n  1: 'tench, Tinca'\n  2: dog\nnc: 3",
    ],
)
def test_other_forms_of_the_same_labels(text):
    assert parse_labels(text) == {0: "café", 1: "tench, Tinca", 2: "dog"}


def test_a_label_map_counts_from_the_background():
    text = 'item {\n name: "/m/1"\n id: 1\n display_name: "cat"\n}\nitem { id: 3 name: \'dog\' }'
    assert parse_labels(text) == {0: "background", 1: "cat", 3: "dog"}


def test_plain_lines_that_resemble_another_form():
    for lines in (["[PAD]", "[UNK]"], ["none", "1 euro", "2 euro"], ["a", "", "b"], ["name", "id"]):
        assert parse_labels("\n".join(lines)) == dict(enumerate(lines))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('["cat", "dog"', "starts as JSON does"),
        ('{"0": "cat", "note": "x"}', "'note' is not"),
        ("id,name\n0,cat\n0,dog", "line 3 repeats"),
        ("id,name\n0,cat\n,dog", "line 3 has no class number"),
    ],
)
def test_a_broken_form_is_not_read_as_lines(text, cause):
    with refused(cause):
        parse_labels(text)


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
