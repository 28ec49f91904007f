"""The collector's settings are the program's again after a model has been read or compiled."""

import gc
import os
import threading
import weakref
from contextlib import contextmanager

import pytest

import nndriver
from nndriver.garbage import rare_collections
from tests.support.models import refused

OWN = (123, 4, 5)


@pytest.fixture(autouse=True)
def own_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(*OWN)
    yield
    gc.set_threshold(*before)
    gc.enable()


@contextmanager
def another_thread_inside():
    entered, done = threading.Event(), threading.Event()

    @rare_collections()
    def stay():
        entered.set()
        done.wait()

    (thread := threading.Thread(target=stay)).start()
    entered.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_the_last_thread_to_leave_restores_the_threshold():
    with another_thread_inside():
        with rare_collections(), rare_collections():
            pass
        assert gc.get_threshold()[0] > OWN[0]
    assert gc.get_threshold() == OWN


def test_a_failure_restores_it():
    with refused("not a .tflite file"):
        nndriver.Model.from_tflite(b"something else")
    assert gc.get_threshold() == OWN


def test_a_collector_that_is_off_stays_off():
    gc.disable()
    gc.set_threshold(0)
    with rare_collections():
        assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 0)
    assert (gc.isenabled(), gc.get_threshold()[0]) == (False, 0)


def test_a_threshold_that_is_set_meanwhile_stays():
    with rare_collections():
        gc.set_threshold(77)
    assert gc.get_threshold()[0] == 77


def test_cycles_are_still_freed():
    class Cycle:
        def __init__(self):
            self.itself = self

    with rare_collections():
        first = weakref.ref(Cycle())
        for _ in range(gc.get_threshold()[0] + 1):
            Cycle()
        assert first() is None


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_does_not_wait_for_its_parents_threads():
    with another_thread_inside():
        if not (child := os.fork()):
            os._exit(gc.get_threshold() != OWN)
    assert os.waitpid(child, 0)[1] == 0
