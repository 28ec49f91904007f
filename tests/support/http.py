"""An HTTP front end in this process, and a plain client."""

import json
import socket
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from typing import NamedTuple

from nndriver.server.access.tokens import Access
from nndriver.server.frontends.http.front import HttpFront


class Answer(NamedTuple):
    status: int
    headers: object
    body: bytes

    def json(self):
        return json.loads(self.body)


class Http(NamedTuple):
    front: HttpFront
    port: int

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def connect(self, tls=None):
        if tls:
            return closing(HTTPSConnection(self.address, timeout=60, context=tls))
        return closing(HTTPConnection(self.address, timeout=60))

    def ask(self, path, body=None, headers=None, tls=None):
        """A GET, or with a body a POST."""
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect(tls) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            return answer_of(connection)


def answer_of(connection):
    with connection.getresponse() as response:
        return Answer(response.status, response.headers, response.read())


@contextmanager
def http_front(server, access=None):
    front = HttpFront(server.inference, access or Access())
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    server.on_loop(front.start([listener]))
    try:
        yield Http(front, port)
    finally:
        server.on_loop(front.stop(5))
