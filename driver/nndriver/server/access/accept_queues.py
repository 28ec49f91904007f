"""Has connections that one host opens together wait on different sockets of a port.

gRPC accepts all that wait on a socket at once, so those would go to one front. Linux chooses the
socket by a hash, which often collides. But it gives a host's connections ports that are a few
even numbers apart, and a socket filter can choose by those.
"""

import ctypes
import socket
import struct
from contextlib import suppress

_SO_ATTACH_REUSEPORT_CBPF = 51
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF


def choose_by_source_port(listener: socket.socket, queues: int) -> None:
    """For any one of the port's sockets. A kernel without such filters keeps to its hash."""
    program = (  # In classic BPF: an operation, where to jump if true and if false, and a constant.
        (0x30, 0, 0, _IP_HEADER),  # A = the first byte
        (0x74, 0, 0, 4),  # A >>= 4, which gives the version
        (0x15, 0, 2, 6),
        (0x01, 0, 0, 40),  # For IPv6, X = the header's length
        (0x05, 0, 0, 1),
        (0xB1, 0, 0, _IP_HEADER),  # For IPv4, X = the length that the header states
        (0x48, 0, 0, _IP_HEADER),  # A = the two bytes after the header
        (0x74, 0, 0, 1),  # A >>= 1
        (0x94, 0, 0, queues),  # A %= queues
        (0x16, 0, 0, 0),  # Return A
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    reference = struct.pack("HP", len(program), ctypes.addressof(code))
    with suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_REUSEPORT_CBPF, reference)
