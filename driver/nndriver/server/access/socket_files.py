"""Who may open a Unix socket's file. It starts as its owner's alone, and is then opened up."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

OWNER_ONLY = 0o600


@dataclass(frozen=True)
class SocketPermissions:
    mode: int = OWNER_ONLY
    group: int | None = None

    def apply(self, path: Path) -> None:
        """The group first, or for a moment the mode would admit the wrong one."""
        if self == PRIVATE:
            return
        # By descriptor, so that a link put in the socket's place cannot redirect the change.
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        try:
            if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                raise OSError(errno.ENOTSOCK, os.strerror(errno.ENOTSOCK))
            file = Path(f"/proc/self/fd/{descriptor}")
            if self.group is not None:
                os.chown(file, -1, self.group)
            file.chmod(self.mode)
        finally:
            os.close(descriptor)


PRIVATE = SocketPermissions()


@contextmanager
def creating_privately() -> Iterator[None]:
    """Around a bind, which takes the file's mode from the umask."""
    umask = os.umask(0o777 & ~OWNER_ONLY)
    try:
        yield
    finally:
        os.umask(umask)
