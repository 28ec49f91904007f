"""Metrics and logs."""

import logging
import subprocess
import sys

import numpy as np
import pytest

import nndriver
from tests.server.supervision import faulty
from tests.server.supervision.test_worker_supervisor import unary
from tests.support.models import negation
from tests.support.service import eventually


def test_metrics_follow_what_happens(start):
    service = start("-T", 1, compute="faulty,reference")
    for _ in range(3):
        assert service.outcome(negation()) == -1
    service.outcome(negation(), faulty.FAIL)
    runs = "nndriver_run_seconds_count"
    assert [service.metric(runs, status=x) for x in ("NONE", "GENERAL_FAILURE")] == [3, 1]
    with pytest.warns(nndriver.FallbackWarning):
        assert service.outcome(unary("LOG")) == 0
    assert service.metric("nndriver_fallbacks_total", cause="failed") == 1
    assert eventually(lambda: any("no logarithms" in each["event"] for each in service.log))
    with service.connect() as device:
        prepared = device.prepare(negation())
        calls = [prepared.execute_async([np.float32([faulty.DAWDLE] * 4)]) for _ in range(3)]
        assert eventually(lambda: service.metric("nndriver_queue_length"))
        assert service.metric("nndriver_models") == 1
        assert all(each.result() for each in calls)
    assert eventually(lambda: not service.metric("nndriver_models"))
    assert service.metric("process_resident_memory_bytes", worker="0") > 0
    assert service.get("/other")[0] == 404


def test_a_text_log_obeys_no_message():
    script = (
        "import logging; from nndriver.server.monitoring import logs;"
        "logs.configure(logs.LogFormat.TEXT, False);"
        f"logging.getLogger('nndriver').log({logging.INFO}, 'a\\n\\x1b[2J', extra={{'b': '\\r'}})"
    )
    log = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert log.endswith(" INFO nndriver: a\\n\\x1b[2J b='\\r'\n") and log.count("\n") == 1
