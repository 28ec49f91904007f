"""Ctrl-C can arrive between any two lines. Wherever it does, nothing is leaked or left locked."""

import gc
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import nndriver
from tests.support.models import negation
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])
SOURCE = str(Path(nndriver.__file__).parent)


def is_interrupted_at(moment, action):
    """Python looks for signals when a function starts, and when a built-in one returns."""
    moments = count()

    def watch(frame, event, argument):
        is_ours = frame.f_code.co_filename.startswith(SOURCE)
        if is_ours and event in ("call", "c_return") and next(moments) == moment:
            raise KeyboardInterrupt

    gc.disable()  # An interrupt inside a finalizer is only printed.
    sys.setprofile(watch)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("way", ["execute", "async"])
def test_an_interrupted_run_gives_up_its_turn(anywhere, local, way):
    prepared = anywhere.prepare(negation())
    run = prepared.execute if way == "execute" else lambda x: prepared.execute_async(x).result(20)
    for moment in count():
        if not is_interrupted_at(moment, lambda: run([X * 100])):
            break
        assert prepared.execute_async([X + moment]).result(20)[0][0] == -1 - moment
        assert prepared.execute([X - moment])[0][0] == moment - 1
    assert moment > 10
    assert eventually(lambda: not local.scheduler.running and not local.scheduler.waiting)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_release_still_frees_the_model(anywhere, backend):
    for moment in count():
        prepared = anywhere.prepare(negation())
        prepared.execute([X])
        is_interrupted = is_interrupted_at(moment, prepared.release)
        del prepared
        gc.collect()
        assert eventually(lambda: not backend.alive), moment
        if not is_interrupted:
            break
    assert moment > 3


ENDLESS_RUNS = """
from concurrent.futures import wait

import nndriver
from tests.engine.test_scheduling import endless_loop

model, inputs = endless_loop()
prepared = nndriver.open("reference").prepare(model)
futures = [prepared.execute_async(inputs) for _ in range(200)]
print(flush=True)
while True:  # Python can miss a signal that comes just as an endless wait begins.
    wait(futures, 0.1)
"""


def test_a_program_with_many_runs_in_its_queue_ends():
    """Each run would loop for 15 s."""
    command, root = [sys.executable, "-c", ENDLESS_RUNS], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE) as program:
        program.stdout.readline()
        program.send_signal(signal.SIGINT)
        try:
            assert program.wait(14) == -signal.SIGINT
        finally:
            program.kill()
