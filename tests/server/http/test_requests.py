"""Requests that are written by hand, good and bad."""

import gc
import gzip
import json
import socket
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nndriver import budget, limits
from nndriver.server.frontends import json_documents
from tests.support.http import answer_of
from tests.support.service import eventually

X = np.float32([1, 4, 2, 3])
ADD, FREE = "/v2/models/add/infer", "/v2/models/free/infer"
LENGTH = "Inference-Header-Content-Length"


def request(data, shape=(4,), datatype="FP32", **more):
    return {"inputs": [{"name": "x", "shape": shape, "datatype": datatype, "data": data, **more}]}


GOOD = json.dumps(request(X.tolist())).encode()


def assert_error(answer, status, message):
    assert (answer.status, answer.headers["Content-Type"]) == (status, "application/json")
    assert message in answer.json()["error"]


@pytest.mark.parametrize("data", [[0, 1, 2, 3, 4, 5.5], [[0, 1, 2], [3, 4, 5.5]]])
def test_flat_and_nested_data(http, data):
    answer = http.ask("/v2/models/matrix/versions/1/infer", request(data, [2, 3]) | {"id": "7"})
    output = {"name": "y", "datatype": "FP32", "shape": [2, 3], "data": [1, 2, 3, 4, 5, 6.5]}
    assert answer.json() == {
        "id": "7",
        "model_name": "matrix",
        "model_version": "1",
        "outputs": [output],
    }


@pytest.mark.parametrize(
    "data",
    [
        [[0, 1], [2, 3], [4, 5]],
        [[0, 1, 2, 3], [4, 5]],
        [[0, 1, 2], 3],
        [[[0], [1], [2]]] * 2,
        [0],
        5,
    ],
)
def test_data_of_another_shape_is_refused(http, data):
    assert_error(http.ask("/v2/models/matrix/infer", request(data, [2, 3])), 400, "input 'x'")


@pytest.mark.parametrize(
    ("model", "datatype", "value"),
    [
        *[("uint8", "UINT8", each) for each in ("256", "-1", "1.5", "1.0", "true", '"1"', "null")],
        ("int8", "INT8", "128"),
        ("int64", "INT64", str(2**63)),
        ("uint64", "UINT64", "-1"),
        ("bool", "BOOL", "1"),
        ("float16", "FP16", "70000"),
        *[("float32", "FP32", each) for each in ("1e39", "2e308", "9" * 400, "false", '"1"', "{}")],
        ("object", "BYTES", "1"),
    ],
    ids=lambda each: each[:10],
)
def test_no_value_is_wrapped_or_converted(http, model, datatype, value):
    body = json.dumps(request(["@", "@"], [2], datatype)).replace('"@"', value)
    assert_error(http.ask(f"/v2/models/{model}/infer", body), 400, datatype)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"id": "1", }', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"inputs": "\xff"}', "not valid JSON"),
        (b"[]", "must be an object"),
        ({}, "'inputs' must be an array"),
        ({"inputs": [1]}, "must be an object"),
        (request([1] * 4) | {"id": 1}, "'id' must be a string"),
        (request([1] * 4) | {"parameters": {"timeout": [1]}}, "'timeout' must be"),
        (request([1], [-1]), "'shape'"),
        (request([1], [True]), "'shape'"),
        (request([1], [2**62] * 64), "takes"),
        (request([1] * 4, datatype="FLOAT"), "not a datatype"),
        (request(None), "exactly one"),
        (request([1] * 4, parameters={"binary_data_size": 16}), "exactly one"),
        (request(None, parameters={"binary_data_size": -1}), "0 or more"),
        (request(None, parameters={"binary_data_size": 16}), "adds up to 16 bytes, but 0"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_malformed_request(http, body, message):
    assert_error(http.ask(ADD, body), 400, message)


@pytest.mark.parametrize(
    ("length", "message"),
    [("-1", "a number"), ("x", "a number"), ("9999", "the body has"), (str(len(GOOD)), "1 follow")],
)
def test_a_wrong_header_length(http, length, message):
    assert_error(http.ask(ADD, GOOD + b"\0", {LENGTH: length}), 400, message)


def test_a_body_that_is_only_the_tensor(http):
    for path in (ADD, FREE):
        answer = http.ask(path, X.tobytes(), {LENGTH: "0"})
        assert answer.body[int(answer.headers[LENGTH]) :] == (X + 1).tobytes()
    assert_error(http.ask(FREE, bytes(7), {LENGTH: "0"}), 400, "not 7")
    assert_error(http.ask("/v2/models/pair/infer", bytes(16), {LENGTH: "0"}), 400, "one input")


def test_bytes_that_json_cannot_hold(http):
    given = request(None, [2], "BYTES", parameters={"binary_data_size": 9})
    header = json.dumps(given).encode()
    body = header + b"\1\0\0\0\xff\0\0\0\0"
    assert_error(http.ask("/v2/models/object/infer", body, {LENGTH: len(header)}), 400, "UTF-8")


def test_wrong_urls_and_methods(http):
    assert_error(http.ask("/v1/models/add"), 404, "nothing is at")
    assert_error(http.ask("/v2/models/%ff"), 400, "UTF-8")
    assert_error(answer := http.ask(ADD), 405, "takes POST")
    assert answer.headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("encoding", "body", "status", "message"),
    [
        ("br", GOOD, 415, "gzip or deflate"),
        ("gzip", GOOD, 400, "not valid gzip"),
        ("gzip", gzip.compress(GOOD)[:-3], 400, "cut short"),
        ("deflate", zlib.compress(GOOD) + b"more", 400, "goes on"),
    ],
    ids=["unknown", "plain", "short", "long"],
)
def test_bad_compression(http, encoding, body, status, message):
    assert_error(http.ask(ADD, body, {"Content-Encoding": encoding}), status, message)


def test_a_refused_encoding_is_not_used(http):
    answer = http.ask(ADD, GOOD, {"Accept-Encoding": "br, gzip;q=0, deflate;q=0.5"})
    assert json.loads(zlib.decompress(answer.body))["model_name"] == "add"


def test_a_large_body_is_refused_however_it_comes(http):
    large = bytes(2**21)
    with limits.applied(limits.Limits(request_bytes=1000)):
        assert_error(http.ask(ADD, b"", {"Content-Length": len(large)}), 413, "over")
        assert_error(http.ask(ADD, iter([large])), 413, "over")
        assert_error(http.ask(ADD, gzip.compress(large), {"Content-Encoding": "gzip"}), 413, "over")
        assert_error(http.ask(FREE, request([0] * 300, [300])), 413, "request_bytes")


def test_a_body_counts_as_memory_while_it_arrives(http):
    gc.collect()  # Or what earlier tests left could be freed meanwhile.
    before = budget.bytes_in_use()
    with http.connect() as connection:
        connection.request("POST", ADD, bytes(2**22), {"Content-Length": 2**23})
        assert eventually(lambda: budget.bytes_in_use() >= before + 2**22)
        with limits.applied(limits.Limits(memory_bytes=before + 2**23, client_memory_percent=100)):
            assert_error(http.ask(ADD, bytes(2**22 + 2**21)), 503, "memory_bytes")
    assert eventually(lambda: budget.bytes_in_use() <= before)


def test_a_client_that_waits_for_permission_to_send(http):
    with http.connect() as connection:
        connection.request(
            "POST", ADD, b"", {"Content-Length": len(GOOD), "Expect": "100-continue"}
        )
        assert connection.sock.recv(100, socket.MSG_PEEK).startswith(b"HTTP/1.1 100")
        connection.send(GOOD)
        assert answer_of(connection).json()["outputs"][0]["data"] == (X + 1).tolist()


def test_others_are_served_while_large_json_is_parsed(http, monkeypatch):
    parsing, may_go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(
        json_documents, "let_other_threads_run", lambda: (parsing.set(), may_go_on.wait(60))
    )
    with ThreadPoolExecutor() as pool:
        large = pool.submit(http.ask, FREE, request([1] * 20_000, [20_000]))
        assert parsing.wait(60)
        assert http.ask(ADD, GOOD).status == 200 and not large.done()
        may_go_on.set()
        assert large.result().json()["outputs"][0]["data"] == [2] * 20_000
