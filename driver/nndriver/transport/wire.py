"""Between the driver's objects and the messages of `driver.proto`."""

import math
from collections.abc import Iterable
from typing import Any

import grpc
import numpy as np

from nndriver.backend.contract import DeviceType, KernelTime
from nndriver.errors import DriverError, ErrorStatus, UnknownName, invalid, require
from nndriver.interface import (
    BackendInfo,
    Capabilities,
    OperationSupport,
    Performance,
    TensorInfo,
    Timing,
)
from nndriver.model.structure import check_size
from nndriver.model.subgraph import array_from_bytes
from nndriver.model.types import Array, OperandType
from nndriver.transport.memory import check_region
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1 import model_pb2

STATUS_KEY = "nndriver-status"
UNKNOWN_KEY = "nndriver-unknown"
CLIENT_KEY = "nndriver-client"
MAX_MESSAGE_BYTES = 2**31 - 1  # Protocol Buffers' own limit.
MAX_PACKET_BYTES = 4096
MESSAGE_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_PING_MS = 60_000
PING_OPTIONS = [
    # A host that vanishes sends no goodbye. Only pings end its sessions, or the calls made to it.
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", _PING_MS),
    ("grpc.http2.ping_timeout_ms", _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 6),
]
# Details travel percent-encoded in metadata, of which clients take 8 KiB.
_MAX_DETAILS_BYTES = 2000

GRPC_CODES = {
    ErrorStatus.DEVICE_UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorStatus.GENERAL_FAILURE: grpc.StatusCode.INTERNAL,
    ErrorStatus.OUTPUT_INSUFFICIENT_SIZE: grpc.StatusCode.OUT_OF_RANGE,
    ErrorStatus.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorStatus.MISSED_DEADLINE_TRANSIENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.MISSED_DEADLINE_PERSISTENT: grpc.StatusCode.DEADLINE_EXCEEDED,
    ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT: grpc.StatusCode.RESOURCE_EXHAUSTED,
}

_DTYPES = {kind.dtype.name.replace("object", "string"): kind.dtype for kind in OperandType}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def check_fits_message(arrays: Iterable[Array | None]) -> None:
    total = 0
    for array in arrays:
        total += 0 if array is None else array.nbytes + 256
    if total > MAX_MESSAGE_BYTES:
        raise DriverError(
            ErrorStatus.RESOURCE_EXHAUSTED_PERSISTENT,
            f"{total} bytes of tensors do not fit gRPC's 2 GiB; run in process with nndriver.open",
        )


def fill_tensor(message: pb.Tensor, array: Array | None) -> None:
    """In place, since adding a finished message to another would copy the data again."""
    if array is None:
        message.omitted = True
        return
    message.dtype = _DTYPE_NAMES[array.dtype]
    message.shape.extend(array.shape)
    if array.dtype.kind == "O":
        message.strings.extend(array.flat)
    else:
        message.data = array.tobytes()


def fill_placed_tensor(message: pb.Tensor, array: Array, pool: str, offset: int) -> None:
    message.dtype = _DTYPE_NAMES[array.dtype]
    message.shape.extend(array.shape)
    message.place.pool, message.place.offset = pool, offset


def decode_tensor(message: pb.Tensor) -> Array:
    """A read-only array."""
    dtype, shape, data = _dtype_of(message), message.shape[:], message.data
    if dtype.kind == "O":
        require(len(message.strings) == math.prod(shape), f"its strings do not fill {list(shape)}")
        return np.array(list(message.strings), object).reshape(shape)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise invalid(f"{len(data)} bytes are not a {dtype} tensor of shape {list(shape)}")
    try:
        if dtype.kind == "b":
            return array_from_bytes(data, dtype).reshape(shape)
        return np.ndarray(shape, dtype, data)
    except ValueError as error:
        raise invalid(str(error)) from None


def is_filled_by(message: pb.Tensor, size: int) -> bool:
    """Whether `size` bytes are exactly its elements, and can be used where they lie.

    Booleans cannot, since `decode_tensor` turns every byte into 0 or 1.
    """
    dtype = _DTYPES.get(message.dtype)
    is_plain = dtype is not None and dtype.kind not in "Ob"
    return is_plain and size == math.prod(message.shape) * _DTYPES[message.dtype].itemsize


def view_placed_tensor(message: pb.Tensor, pool: Array) -> Array:
    dtype, shape, offset = _dtype_of(message), tuple(message.shape), message.place.offset
    require(not dtype.hasobject, "strings cannot lie in a pool")
    require(offset % dtype.itemsize == 0, "its offset is not a multiple of an element's size")
    check_size(shape, dtype.itemsize)
    check_region(offset, math.prod(shape) * dtype.itemsize, pool.size)
    return np.ndarray(shape, dtype, pool, offset)


def _dtype_of(message: pb.Tensor) -> np.dtype[Any]:
    try:
        return _DTYPES[message.dtype]
    except KeyError:
        raise invalid(f"unknown dtype {message.dtype!r}") from None


def encode_failure(error: DriverError) -> pb.Failure:
    details = error.message.encode(errors="replace")[:_MAX_DETAILS_BYTES]
    return pb.Failure(
        status=error.status.name,
        message=details.decode(errors="ignore"),
        unknown=isinstance(error, UnknownName),
    )


def decode_failure(message: pb.Failure) -> DriverError:
    kind = UnknownName if message.unknown else DriverError
    return kind(ErrorStatus[message.status], message.message)


def encode_tensor_info(info: TensorInfo) -> pb.TensorInfo:
    return pb.TensorInfo(
        name=info.name,
        dtype=_DTYPE_NAMES[info.dtype],
        shape=None if info.shape is None else model_pb2.Shape(extents=info.shape),
        scale=info.scale,
        zero_point=info.zero_point,
    )


def decode_tensor_info(message: pb.TensorInfo) -> TensorInfo:
    shape = tuple(message.shape.extents) if message.HasField("shape") else None
    dtype = _DTYPES[message.dtype]
    return TensorInfo(message.name, dtype, shape, message.scale, message.zero_point)


def encode_capabilities(capabilities: Capabilities) -> pb.GetCapabilitiesResponse:
    backends = [
        pb.BackendInfo(name=each.name, device=each.device, device_type=each.device_type.name)
        for each in capabilities.backends
    ]
    performance = [
        pb.Performance(subject=subject, time=each.time, power=each.power)
        for subject, each in capabilities.performance.items()
    ]
    return pb.GetCapabilitiesResponse(
        version=capabilities.version,
        backends=backends,
        device_type=capabilities.device_type.name,
        build=capabilities.build,
        extensions=capabilities.extensions,
        performance=performance,
        model_cache_files=capabilities.cache_files[0],
        data_cache_files=capabilities.cache_files[1],
    )


def decode_capabilities(message: pb.GetCapabilitiesResponse) -> Capabilities:
    backends = (BackendInfo(b.name, b.device, DeviceType[b.device_type]) for b in message.backends)
    return Capabilities(
        message.version,
        tuple(backends),
        DeviceType[message.device_type or message.backends[0].device_type],
        message.build,
        tuple(message.extensions),
        {each.subject: Performance(each.time, each.power) for each in message.performance},
        (message.model_cache_files, message.data_cache_files),
    )


def encode_support(support: OperationSupport) -> pb.OperationSupport:
    return pb.OperationSupport(
        supported=support.backend is not None,
        type=support.type,
        backend=support.backend or "",
        refusals=[pb.Refusal(backend=name, reason=why) for name, why in support.refusals.items()],
    )


def decode_support(message: pb.OperationSupport) -> OperationSupport:
    refusals = {refusal.backend: refusal.reason for refusal in message.refusals}
    return OperationSupport(message.type, message.backend or None, refusals)


def encode_timing(timing: Timing) -> pb.Timing:
    kernels = [pb.KernelTime(**vars(each)) for each in timing.kernels]
    return pb.Timing(device_ns=timing.device_ns, driver_ns=timing.driver_ns, kernels=kernels)


def decode_timing(message: pb.Timing) -> Timing:
    kernels = (
        KernelTime(
            k.name, tuple(k.operations), k.duration_ns, k.start_ns, k.bytes_moved, k.arithmetic
        )
        for k in message.kernels
    )
    return Timing(message.device_ns, message.driver_ns, tuple(kernels))
