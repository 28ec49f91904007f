"""A client that behaves as Frigate's zmq plug-in does, and a model for it."""

import json
import socket
from contextlib import contextmanager

import numpy as np
import zmq

from nndriver.formats.tflite.writer import TfliteWriter
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address


class Detector:
    def __init__(self, endpoint, kind=zmq.REQ):
        self.socket = zmq.Context.instance().socket(kind)
        self.socket.rcvtimeo, self.socket.linger = 60_000, 0
        self.socket.connect(endpoint)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, header, *parts):
        header = header if isinstance(header, bytes) else json.dumps(header).encode()
        self.socket.send_multipart([header, *parts])

    def receive(self):
        (answer,) = self.socket.recv_multipart()
        return answer

    def ask(self, header, *parts):
        self.send(header, *parts)
        return self.receive()

    def query(self, name):
        answer = json.loads(self.ask({"model_request": True, "model_name": name}))
        return answer["model_available"], answer["model_loaded"]

    def announce(self, name, content):
        """Whether the model is ready."""
        is_available, is_loaded = self.query(name)
        if is_available:
            return is_loaded
        answer = json.loads(self.ask({"model_data": True, "model_name": name}, content))
        return answer["model_saved"] and answer["model_loaded"]

    def send_frame(self, pixels, model_type="yolonas"):
        header = {"shape": pixels.shape, "dtype": pixels.dtype.name, "model_type": model_type}
        self.send(header, pixels.tobytes())

    def rows(self):
        return np.frombuffer(self.receive(), np.float32).reshape(20, 6)

    def detect(self, pixels, model_type="yolonas"):
        self.send_frame(pixels, model_type)
        return self.rows()


def echoing(label, height=7):
    """A .tflite file that gives its frame's rows as YOLO-NAS would, and adds to the class."""
    writer = TfliteWriter()
    x, rows = writer.tensor([1, height, 7, 1]), writer.tensor([height, 7])
    y = writer.tensor([height, 7])
    writer.operator("RESHAPE", [x, writer.constant(np.int32([height, 7]))], [rows])
    writer.operator("ADD", [rows, writer.constant(np.float32([0, 0, 0, 0, 0, 0, label]))], [y])
    writer.set_boundary([x], [y])
    return writer.to_bytes()


def frame(score=0.75, height=7):
    """For `echoing`: one box, which covers it all."""
    pixels = np.zeros((1, height, 7, 1), np.float32)
    pixels[0, 0, :, 0] = [0, 0, 0, 7, height, score, 0]
    return pixels


def found(label, score=0.75):
    return [[label, score, 0, 0, 1, 1]] + [[0] * 6] * 19


@contextmanager
def serving_frigate(device, **settings):
    """Gives the endpoint."""
    settings = Settings(**settings)
    with Server(device, Address.parse("127.0.0.1:0"), settings) as server:
        server.load_models(strict=True)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setblocking(False)
        endpoint = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        server.on_loop(server.serve_frigate([listener], settings))
        yield endpoint
