from tests.support.fixtures import anywhere, backend, far, local, near, remote, server

__all__ = ["anywhere", "backend", "far", "local", "near", "remote", "server"]
