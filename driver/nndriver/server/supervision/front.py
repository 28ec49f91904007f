"""The process of a front: its start, its heartbeats and its drain."""

import asyncio
import gc
import os
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection

import uvloop

from nndriver import limits
from nndriver.errors import DriverError
from nndriver.server.access.inherited import InheritedListeners
from nndriver.server.frontends.heap import keep_freed_memory
from nndriver.server.fronts.server import FrontServer
from nndriver.server.fronts.slot import DESCRIPTORS
from nndriver.server.monitoring import logs
from nndriver.server.settings import DRAIN_SECONDS
from nndriver.server.supervision.child import (
    HEARTBEAT_SECONDS,
    allow_all_descriptors,
    begin_as_child,
)
from nndriver.server.supervision.messages import (
    FrontConfig,
    Heartbeat,
    Listening,
    Ready,
    receive,
    receive_descriptor,
    send,
)


def main() -> None:
    link, (handover,) = begin_as_child()
    allow_all_descriptors()
    keep_freed_memory()
    with suppress(EOFError, BrokenPipeError):  # The supervisor has gone.
        config = receive(link, FrontConfig)
        inherited = InheritedListeners([receive_descriptor(link) for _ in range(config.listeners)])
        log = logs.configure(config.log_format, config.verbose, hold=True, front=config.number)
        try:
            with limits.applied(config.limits):
                uvloop.run(_serve(config, link, inherited, socket.socket(fileno=handover), log))
        except DriverError as error:
            send(link, error)


async def _serve(
    config: FrontConfig,
    link: Connection,
    inherited: InheritedListeners,
    handover: socket.socket,
    log: logs.DeferredHandler,
) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    server = FrontServer(config.local_socket, config.secret, config.access)
    try:
        await server.start(inherited, handover if config.has_http else None)
        send(link, Listening(), inherited.placeholders.values())
        gc.freeze()  # So that collections need not visit all that was imported.

        async def send_heartbeats() -> None:
            while True:
                descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
                send(link, Heartbeat(descriptors - DESCRIPTORS * server.link.slots, stop.is_set()))
                if link.poll():
                    receive(link, Ready)
                    log.release_records()
                server.link.close_unused_slots()
                await asyncio.sleep(HEARTBEAT_SECONDS)

        heartbeats = asyncio.create_task(send_heartbeats())
        heartbeats.add_done_callback(lambda _: stop.set())
        await stop.wait()
        send(link, Heartbeat(0, is_draining=True))
    finally:
        inherited.detach()
    await server.stop(DRAIN_SECONDS)
    heartbeats.cancel()


if __name__ == "__main__":
    main()
