"""The client for asyncio. Runs take no thread here, and cancelling a task cancels its run."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Self

from nndriver.client.connection import RECONNECT_SECONDS
from nndriver.client.credentials import FilePath
from nndriver.client.device import connect
from nndriver.formats.model import Model
from nndriver.interface import (
    Capabilities,
    Device,
    Inputs,
    PreparedModel,
    Priority,
)
from nndriver.model.types import Array
from nndriver.model.wiring import Feedback
from nndriver.transport.address import DEFAULT_ADDRESS


class AsyncPreparedModel:
    def __init__(self, blocking: PreparedModel) -> None:
        self.blocking = blocking
        """The same model, for its `inputs`, `outputs`, `placement`, streams and bursts."""

    async def execute(
        self, inputs: Inputs, *, timeout: float | None = None, loop_timeout: float | None = None
    ) -> list[Array]:
        future = self.blocking.execute_async(inputs, timeout=timeout, loop_timeout=loop_timeout)
        return await asyncio.wrap_future(future)

    async def release(self) -> None:
        await asyncio.to_thread(self.blocking.release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.release()


class AsyncDevice:
    """Over any device, so also one in this process."""

    def __init__(self, blocking: Device) -> None:
        self.blocking = blocking

    async def get_capabilities(self) -> Capabilities:
        return await asyncio.to_thread(self.blocking.get_capabilities)

    async def get_supported_operations(self, model: Model) -> list[bool]:
        return await asyncio.to_thread(self.blocking.get_supported_operations, model)

    async def prepare(
        self,
        model: Model,
        *,
        half: bool = False,
        priority: int = Priority.MEDIUM,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> AsyncPreparedModel:
        prepare = partial(self.blocking.prepare, feedback=feedback, outputs=outputs)
        return AsyncPreparedModel(
            await asyncio.to_thread(prepare, model, half=half, priority=priority)
        )

    async def open_model(
        self,
        name: str,
        *,
        version: int | str | None = None,
        priority: int = Priority.MEDIUM,
        signature: str | None = None,
        feedback: Feedback = False,
        outputs: Sequence[str] | None = None,
    ) -> AsyncPreparedModel:
        open_model = partial(
            self.blocking.open_model, signature=signature, feedback=feedback, outputs=outputs
        )
        return AsyncPreparedModel(
            await asyncio.to_thread(open_model, name, version=version, priority=priority)
        )

    async def close(self) -> None:
        await asyncio.to_thread(self.blocking.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


async def connect_async(
    address: str = DEFAULT_ADDRESS,
    timeout: float | None = 10,
    *,
    shared_memory: bool = True,
    reconnect: float = RECONNECT_SECONDS,
    token: str | None = None,
    tls: bool | None = None,
    tls_ca: FilePath | None = None,
    tls_cert: FilePath | None = None,
    tls_key: FilePath | None = None,
) -> AsyncDevice:
    """Like `connect`."""
    device = await asyncio.to_thread(
        connect,
        address,
        timeout,
        shared_memory=shared_memory,
        reconnect=reconnect,
        token=token,
        tls=tls,
        tls_ca=tls_ca,
        tls_cert=tls_cert,
        tls_key=tls_key,
    )
    return AsyncDevice(device)
