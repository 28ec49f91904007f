"""Triton's system shared memory: parts of files in /dev/shm that hold a client's tensors."""

import os
import resource
import stat
import weakref
from dataclasses import dataclass

import numpy as np

from nndriver.errors import DriverError, ErrorStatus, invalid, require
from nndriver.model.types import Array
from nndriver.server.calls.inference import parameters
from nndriver.server.calls.inference.refusals import (
    AlreadyExists,
    Forbidden,
    NotFound,
    Unimplemented,
)
from nndriver.server.calls.preparation import Caller
from nndriver.v1 import inference_pb2 as pb

REGION, OFFSET, BYTE_SIZE = (
    "shared_memory_region",
    "shared_memory_offset",
    "shared_memory_byte_size",
)
"""The parameters of a tensor that lies in a region."""

MAX_REGIONS = 1024
_MAX_NAME_LENGTH = 255
_FOLDER = "/dev/shm"


class Region:
    """Its file stays open while a request uses it, even after it has been unregistered.

    It is read and written by system calls and never mapped, since touching a mapping whose file
    the client has truncated would kill this process.
    """

    def __init__(self, request: pb.SystemSharedMemoryRegisterRequest) -> None:
        self.name, self.key = request.name, request.key
        self.offset, self.size = request.offset, request.byte_size
        self.is_registered = True
        self.descriptor = _open(request.key)
        weakref.finalize(self, os.close, self.descriptor)
        found = os.fstat(self.descriptor)
        require(stat.S_ISREG(found.st_mode), f"{self.key!r} is not shared memory")
        require(
            self.offset + self.size <= found.st_size,
            f"{self.size} bytes at offset {self.offset} do not fit {self.key!r}, "
            f"which has {found.st_size}",
        )


@dataclass(frozen=True, slots=True)
class Place:
    """One tensor's part of a region."""

    region: Region
    offset: int
    size: int

    def read(self) -> memoryview:
        content = np.empty(self.size, np.uint8).data
        rest, start = content, self.region.offset + self.offset
        while rest:
            if not (count := os.preadv(self.region.descriptor, [rest], start)):
                raise self._truncated()
            rest, start = rest[count:], start + count
        return content

    def write(self, content: Array) -> None:
        """`content` is flat uint8."""
        rest, start = content.data, self.region.offset + self.offset
        if len(rest) > self.size:
            raise invalid(f"its {BYTE_SIZE} is {self.size}, and should be at least {len(rest)}")
        if os.fstat(self.region.descriptor).st_size < start + len(rest):
            raise self._truncated()
        while rest:
            count = os.pwrite(self.region.descriptor, rest, start)
            rest, start = rest[count:], start + count

    def _truncated(self) -> DriverError:
        return invalid(f"the region {self.region.name!r} was truncated after it was registered")


class Regions:
    """The registered regions, by name. As in Triton, all clients share the names."""

    def __init__(self, is_allowed: bool) -> None:
        self.is_allowed = is_allowed
        self._regions: dict[str, Region] = {}
        # Sessions may take half of the descriptors, and connections need the rest.
        self._most = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, MAX_REGIONS)

    def register(self, request: pb.SystemSharedMemoryRegisterRequest, caller: Caller) -> None:
        self._check(caller)
        for part in (request.name, request.key):
            require(
                0 < len(part) <= _MAX_NAME_LENGTH,
                f"a region's name and key must have 1 to {_MAX_NAME_LENGTH} characters",
            )
        if request.name in self._regions:
            raise AlreadyExists(f"shared memory region {request.name!r} already in manager")
        if len(self._regions) >= self._most:
            message = f"the service already has {self._most} regions; unregister some"
            raise DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, message)
        self._regions[request.name] = Region(request)

    def unregister(self, name: str, caller: Caller) -> None:
        """All of them, if the name is empty. An unknown name is no error."""
        self._check(caller)
        for each in [name] if name else [*self._regions]:
            if region := self._regions.pop(each, None):
                region.is_registered = False

    def listed(self, name: str, caller: Caller) -> list[Region]:
        """All of them, if the name is empty."""
        self._check(caller)
        return [self._find(name)] if name else [*self._regions.values()]

    def place(self, given: parameters.Parameters, caller: Caller) -> Place | None:
        """Where a tensor with these parameters lies. None if it travels with the message."""
        if REGION not in given:
            require(OFFSET not in given and BYTE_SIZE not in given, f"it needs a {REGION}")
            return None
        self._check(caller)
        region = self._find(parameters.text(given, REGION))
        require(BYTE_SIZE in given, f"it needs a {BYTE_SIZE}")
        offset, size = parameters.amount(given, OFFSET), parameters.amount(given, BYTE_SIZE)
        require(
            offset + size <= region.size,
            f"{size} bytes at offset {offset} do not fit the region {region.name!r}, "
            f"which has {region.size}",
        )
        return Place(region, offset, size)

    def _find(self, name: str) -> Region:
        if name not in self._regions:
            raise NotFound(f"Unable to find system shared memory region: {name[:200]!r}")
        return self._regions[name]

    def _check(self, caller: Caller) -> None:
        if not self.is_allowed:
            raise Unimplemented("shared memory needs `nndriver serve --allow-shared-memory`")
        if not caller.is_local:
            raise Forbidden("shared memory is only for callers on the service's host")


def _open(key: str) -> int:
    """As shm_open does. With no slash and no link, the name cannot lead out of the folder."""
    name = key.lstrip("/")
    require(
        name not in ("", ".", "..") and "/" not in name and "\0" not in name,
        f"a key must be a name such as '/input', with no further slash, not {key!r}",
    )
    try:
        return os.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise invalid(f"Unable to open shared memory region: {key!r}: {error.strerror}") from None
