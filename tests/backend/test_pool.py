"""A pool bounds its runs, and keeps every permit whatever interrupts them."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from nndriver.backend.pool import Pool


def resource_of(slot, first):
    slot.resource = slot.resource or first
    return slot.resource


def test_one_thread_keeps_getting_one_resource():
    pool = Pool(4)
    assert [pool.use(resource_of, name) for name in "abc"] == ["a"] * 3


def test_no_more_slots_than_the_limit():
    pool, both = Pool(2), threading.Barrier(2)

    def work(slot, _):
        both.wait(30)
        return slot

    with ThreadPoolExecutor(6) as threads:
        assert len({*threads.map(lambda each: pool.use(work, each), range(2))}) == 2
        slots = threads.map(lambda each: pool.use(lambda slot, _: slot, each), range(200))
        assert len({*slots}) <= 2


def test_a_thread_that_comes_back_does_not_pass_one_that_waits():
    def start_other(slot, _):
        other.start()
        while pool._next_in_line.acquire(blocking=False):
            pool._next_in_line.release()
            time.sleep(0.001)

    def note(slot, name):
        order.append(name)

    pool, order = Pool(1), []
    other = threading.Thread(target=pool.use, args=(note, "waited"))
    pool.use(start_other, None)
    pool.use(note, "came back")
    other.join()
    assert order == ["waited", "came back"]


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_interrupt_at_any_bytecode(is_warm):
    def interrupted(pool, target):
        steps = count()

        def trace(frame, event, _):
            frame.f_trace_opcodes = True
            if event == "opcode" and next(steps) == target:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        try:
            sys.settrace(trace)
            pool.use(resource_of, "a")
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    for target in count():
        pool = Pool(1)
        if is_warm:
            pool.use(resource_of, "a")
        was_interrupted = interrupted(pool, target)
        assert pool._permits.qsize() == 1 and not pool._next_in_line._is_owned(), target
        assert pool.use(resource_of, "a") == "a"
        if not was_interrupted:
            break
    assert target > 20
