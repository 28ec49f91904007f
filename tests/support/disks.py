"""What disks do to files."""

import os


def truncated(path):
    os.truncate(path, path.stat().st_size // 2)


def flipped(path):
    content = bytearray(path.read_bytes())
    content[-len(content) // 3] ^= 1
    path.write_bytes(content)


def emptied(path):
    os.truncate(path, 0)


def zeroed(path):
    """As after a loss of power, when the size reached the disk and the content did not."""
    path.write_bytes(bytes(path.stat().st_size))


def made_a_folder(path):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def made_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


DAMAGES = [truncated, flipped, emptied, zeroed, made_a_folder, made_a_pipe]
