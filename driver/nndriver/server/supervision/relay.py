"""Joins each connection on a Unix socket to the worker that has the fewest."""

import asyncio
import socket
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Self

from nndriver.server.access.binding import listening_privately
from nndriver.server.supervision.keeper import Keeper
from nndriver.transport.address import Address

_CHUNK_BYTES = 2**20


class Relay:
    def __init__(self, address: Address, keepers: Sequence[Keeper]) -> None:
        assert address.socket_path
        self._path, self._keepers = address.socket_path, keepers
        self._connections: Counter[Keeper] = Counter()
        self._socket = socket.socket(socket.AF_UNIX)
        with listening_privately(address):
            self._socket.bind(str(self._path))
        self._socket.listen(socket.SOMAXCONN)
        threading.Thread(None, asyncio.run, "nndriver-relay", (self._serve(),), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Connections end with their workers."""
        self._path.unlink(missing_ok=True)

    async def _serve(self) -> None:
        server = await asyncio.start_unix_server(
            self._join, sock=self._socket, limit=_CHUNK_BYTES, backlog=socket.SOMAXCONN
        )
        await server.serve_forever()

    async def _join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        keeper = min(
            self._keepers, key=lambda x: (not x.is_ready, not x.address, self._connections[x])
        )
        self._connections[keeper] += 1
        try:
            with closing(writer), suppress(OSError):
                if address := keeper.address:
                    back, forth = await asyncio.open_unix_connection(
                        address.socket_path, limit=_CHUNK_BYTES
                    )
                    await asyncio.gather(_pass_on(reader, forth), _pass_on(back, writer))
        finally:
            self._connections[keeper] -= 1


async def _pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()
