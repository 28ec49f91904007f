"""Mutated messages for the front ends whose parsers are our own: HTTP and Frigate."""

import gzip
import json
import socket
from contextlib import ExitStack
from functools import cache

import numpy as np

from nndriver import DriverError, ErrorStatus
from nndriver.interface import TensorInfo
from nndriver.server.frontends.frigate import messages
from nndriver.server.frontends.frigate.detections import detections, layout_of
from nndriver.server.settings import Settings
from tests.fuzz import mutations
from tests.fuzz.requests import X, service_in
from tests.support.frigate import Detector, echoing, found, frame
from tests.support.http import http_front

LENGTH = "Inference-Header-Content-Length"
_for_the_process = ExitStack()


@cache
def _http(folder):
    return _for_the_process.enter_context(http_front(service_in(folder).server))


@cache
def _detectors(folder):
    """One that sends the mutations, and one that must not notice."""
    server, listener = service_in(folder).server, socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    server.on_loop(server.serve_frigate([listener], Settings()))
    detectors = Detector(endpoint), Detector(endpoint)
    assert all(each.announce("a.tflite", echoing(1)) for each in detectors)
    return detectors


def _http_requests():
    """By name: the path, the JSON, and the binary data after it."""

    def tensor(name, datatype, shape, **rest):
        return {"name": name, "datatype": datatype, "shape": shape, **rest}

    flat = tensor("x", "FP32", [4], data=X.tolist())
    binary = tensor("x", "FP32", [4], parameters={"binary_data_size": 16})
    best = {"name": "y", "parameters": {"classification": 2, "binary_data": False}}
    options = {"binary_data_output": True, "timeout": 10**9}
    indices = tensor("i", "INT32", [2], data=[3, 0])
    nested = tensor("x", "UINT8", [2, 1, 2], data=[[[1, 2]], [[3, 255]]])
    add = "/v2/models/add/versions/1/infer"
    return {
        "flat": (add, {"inputs": [flat]}, b""),
        "binary": (add, {"id": "7", "inputs": [binary], "parameters": options}, X.tobytes()),
        "classes": (add, {"inputs": [flat], "outputs": [best]}, b""),
        "mixed": ("/v2/models/gather/infer", {"inputs": [indices, binary]}, X.tobytes()),
        "nested": (add, {"inputs": [nested]}, b""),
        "strings": (add, {"inputs": [tensor("x", "BYTES", [2], data=["é", ""])]}, b""),
        "index": ("/v2/repository/index", {"ready": True}, b""),
    }


def http_request(random, case):
    http = _http(case.folder)
    case.seed, (path, document, binary) = random.choice([*_http_requests().items()])
    place = random.choice(["document"] * 5 + ["text", "binary", "length", "gzip", "path"])
    if place == "document":
        mutations.in_document(random, document)
    text, headers = json.dumps(document).encode(), {}
    text = mutations.in_bytes(random, text) if place == "text" else text
    body = text + (mutations.in_bytes(random, binary) if place == "binary" else binary)
    if binary or place == "length":
        headers[LENGTH] = mutations.integer(random, len(text)) if place == "length" else len(text)
    if place == "gzip":
        body = mutations.in_bytes(random, gzip.compress(body, mtime=0))
        headers["Content-Encoding"] = "gzip"
    if place == "path":
        changed = mutations.in_bytes(random, path[1:].encode())
        path = "/" + "".join(chr(x) if 32 < x < 127 else f"%{x:02x}" for x in changed).lstrip("/")
    case.stage = "request"
    answer = http.ask(path, body, headers)
    good_path, good, _ = _http_requests()["flat"]
    assert http.ask(good_path, good).json()["outputs"][0]["data"] == (X + 1).tolist()
    if answer.status != 200:
        status = (
            ErrorStatus.INVALID_ARGUMENT if answer.status < 500 else ErrorStatus.GENERAL_FAILURE
        )
        raise DriverError(status, answer.json()["error"])
    if (case.seed, place) == ("flat", "document"):
        sent = np.float32(document["inputs"][0]["data"])
        np.testing.assert_array_equal(np.float32(answer.json()["outputs"][0]["data"]), sent + 1)


def frigate_message(random, case):
    detector, bystander = _detectors(case.folder)
    header = {"shape": [1, 7, 7, 1], "dtype": "float32", "model_type": "yolonas"}
    case.seed, document, parts = random.choice(
        [
            *[("frame", header, [frame().tobytes()])] * 4,
            ("query", {"model_request": True, "model_name": "other.tflite"}, []),
            ("upload", {"model_data": True, "model_name": "a.tflite"}, [echoing(1)]),
        ]
    )
    if is_in_document := random.random() < 0.5:
        mutations.in_document(random, document)
    parts = [json.dumps(document).encode(), *parts]
    if not is_in_document and random.random() < 0.2:
        mutations.in_list(random, parts, b"")
    elif not is_in_document:
        position = random.randrange(len(parts))
        parts[position] = mutations.in_bytes(random, parts[position])
    case.stage = "request"
    answer = detector.ask(*parts or [b""])
    assert bystander.detect(frame()).tolist() == found(1)
    if len(answer) == 480:
        _check_rows(np.frombuffer(answer, np.float32).reshape(20, 6))
    else:
        assert {type(each) for each in json.loads(answer).values()} == {bool}
    messages.parse([*map(memoryview, parts)])  # The answer does not show whether it failed clearly.


def frigate_outputs(random, case):
    """A detector chooses its model, and so the shapes and values that are decoded."""
    cells = 4 * 8 + 2 * 4 + 1 * 2
    case.seed, shapes = random.choice(
        [
            ("ssd", [[1, 5, 4], [1, 5], [1, 5], [1]]),
            ("yologeneric", [[1, 7, cells]]),
            ("yologeneric", [[1, 3 * cells, 7]]),
            ("yologeneric", [[1, 300, 6]]),
            ("yologeneric", [[1, cells, 64], [1, cells, 3]]),
            ("yolox", [[1, cells, 7]]),
            ("yolonas", [[5, 7]]),
        ]
    )
    shape = random.choice(shapes)
    match random.randrange(4):
        case 0:
            mutations.in_list(random, shapes, [])
        case 1:
            shape[random.randrange(len(shape))] = random.choice((0, 1, 2, 4, 5, 64, cells))
        case 2:
            shape[:] = random.choice(([], shape[1:], [1, *shape], shape[::-1]))
    generator = np.random.default_rng(random.randrange(2**32))
    values = [0, 1, 0, 1, *random.choices(mutations.REALS, k=random.randrange(3))]
    outputs = [np.array(generator.choice(values, each), np.float32) for each in shapes]
    infos = [TensorInfo("", each.dtype, each.shape, 0, 0) for each in outputs]
    case.stage = "request"
    _check_rows(detections(layout_of(case.seed), outputs, infos, 32, 64))


def _check_rows(rows):
    assert ((rows[:, 1:] >= 0) & (rows[:, 1:] <= 1)).all() and (np.diff(rows[:, 1]) <= 0).all()
    assert (rows[:, 0] >= 0).all() and (rows[:, 0] % 1 == 0).all()
