"""Runs rows in another process, so that a crash or a hang in native code costs one row."""

import multiprocessing
import os
import signal
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor


def _set_environment(variables):
    os.environ.update(variables)
    return os.getpid()


class Worker:
    def __init__(self, limit_seconds, environment=None):
        """The environment is set before the first row, and so before any OpenCL driver loads."""
        self._limit_seconds, self._environment = limit_seconds, environment or {}
        self._pool = None

    def call(self, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._pid = self._pool.submit(_set_environment, self._environment).result()
        try:
            return self._pool.submit(function, *arguments).result(self._limit_seconds)
        except BrokenExecutor:
            self._pool = None
            raise
        except TimeoutError:
            self.close()
            raise

    def close(self):
        """By a signal, since a GPU driver may hang as it unloads."""
        if self._pool is not None:
            os.kill(self._pid, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
