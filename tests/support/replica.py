"""A service in the test's own process, which can vanish and return at the same address."""

from contextlib import ExitStack

import numpy as np

import nndriver
from nndriver.engine.device import LocalDevice
from nndriver.server.server import Server
from nndriver.transport.address import Address
from tests.formats.tflite.stateful import accumulator
from tests.support.nets import built
from tests.support.service import Watched

ONE = np.float32([1, 1])


def counter():
    """Given ONE, its runs in a stream give 0, 1, 2 and so on as their first element."""
    return nndriver.Model.from_tflite(built(accumulator)[0])


class Replica:
    def __init__(self, settings=None):
        self.address, self.settings = Address.parse("127.0.0.1:0"), settings
        self._started = ExitStack()
        self.start()

    def start(self, name="watched", watch=None):
        self.backend = Watched()
        self.server = Server(LocalDevice({name: self.backend}), self.address, self.settings, watch)
        self.address, self.sessions = self.server.address, self.server.service.sessions
        self._started.callback(self.server.stop)
        self._started.callback(self.backend.may_finish.set)

    def vanish(self):
        """Calls in flight get no answer, as after a crash."""

        async def crash(server):
            server.listener.stop()
            for slot in [*server.listener.slots]:
                slot.close()
            await server._grpc.stop(0)

        self.server.on_loop(crash(self.server))

    def hold_runs(self):
        self.backend.running.clear()
        self.backend.may_finish.clear()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._started.close()
