"""ANeuralNetworksMemory_copy, where a side is one of the service's buffers."""

from nndriver.backend.residency import on_host
from nndriver.engine.buffers import Buffer, cleared_on_failure
from nndriver.errors import require
from nndriver.server.calls.sessions import Session
from nndriver.transport import wire
from nndriver.v1 import ndk_pb2 as ndk


def copy(session: Session, message: ndk.NdkCopy) -> bytes:
    """Gives the bytes if the target is the client's own memory."""
    source, target = (
        session.find(handle, Buffer) if handle else None
        for handle in (message.source_memory, message.target_memory)
    )
    require(source or target, "neither memory was made from a descriptor")
    if source is target:
        return b""
    with cleared_on_failure([target] if target else []):
        require(not (source and source.is_empty), "the source was never written")
        if source and target:
            require(source.encoding == target.encoding, "the types or quantizations differ")
            value = on_host(source.value())
            target.copy_from(value.tobytes(), value.shape)
        elif target:
            target.copy_from(message.data, ())
        elif source:
            wire.check_fits_message([value := source.copy_to(message.size)])
            return value.tobytes()
    return b""
