"""mortal_service.py STORE BYTES [EVENT]: a service that SIGKILLs itself as it is about to do the
audited EVENT to a file that exists in its store.
"""

import os
import signal
import sys
from pathlib import Path

import nndriver
from nndriver import limits
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address


def main(folder, most_bytes, fatal_event=None):
    def die_on_cue(event, arguments):
        if event == fatal_event and (path := Path(arguments[0])).is_relative_to(folder):  # noqa: SIM102
            if path.exists():
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(die_on_cue)
    device, settings = nndriver.open(["reference"]), Settings(store_folder=Path(folder))
    with (
        limits.applied(limits.Limits(store_bytes=int(most_bytes))),
        Server(device, Address.parse("127.0.0.1:0"), settings) as server,
    ):
        print(server.address, flush=True)
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
