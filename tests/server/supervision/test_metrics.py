"""Refusals, queue time and batch size in the metrics, and the dashboard that shows them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nndriver.transport.local_socket import ask
from nndriver.v1 import driver_pb2 as pb
from nndriver.v1.local_pb2 import ShareRequest
from tests.support.inference import adding
from tests.support.models import refused
from tests.support.service import eventually

DASHBOARD = Path(__file__).parents[3] / "deploy/grafana-dashboard.json"
X = np.ones((1, 4), np.float32)
TOKEN = "sesame"


@pytest.fixture
def service(start, tmp_path):
    """It has answered three requests for the model "add"."""
    (tmp_path / "add.json").write_text(adding(1, X.shape))
    options = "--model", f"add={tmp_path / 'add.json'}", "--max-batch", 2
    service = start(*options, compute="reference", NNDRIVER_TOKEN=TOKEN)
    with service.connect(token=TOKEN) as device:
        prepared = device.open_model("add")
        assert all(prepared.execute([X])[0].sum() == 8 for _ in range(3))
    assert eventually(lambda: service.metric("nndriver_model_batch_size_count", model="add") == 3)
    return service


def test_refusals_are_counted_by_cause_and_only_runs_have_a_queue_time(service):
    def refusals():
        causes = "access", "translation", "admission"
        return [service.metric("nndriver_refused_requests_total", cause=x) for x in causes]

    assert refusals() == [0, 0, 0]
    for token in ("", "wrong"):
        with refused("token"):
            service.connect(token=token)
    local_socket = f"{service.address.removeprefix('unix:')}.shm"
    assert ask(local_socket, ShareRequest(open_session=True, secret="wrong")) is None
    with service.connect(token=TOKEN) as device:
        for _ in range(2):
            with refused("unknown handle"):
                device._connection.grpc.call("Execute", pb.ExecuteRequest(handle="none"))
        with refused("input 0"):
            device.open_model("add").execute([X[:, :3]])
    assert eventually(lambda: refusals() == [3, 2, 1])
    assert service.metric("nndriver_queue_seconds_count", model="add") == 3
    answered = service.metric("nndriver_run_seconds_sum", model="add", status="NONE")
    assert 0 < service.metric("nndriver_queue_seconds_sum", model="add") < answered
    assert service.metric("nndriver_batch_size_sum") == 3


def test_the_dashboard_names_only_metrics_and_labels_that_exist(service):
    labels = {}
    for family in text_string_to_metric_families(service.get("/metrics")[1]):
        for sample in family.samples:
            labels[sample.name] = {*sample.labels, "instance"}  # Prometheus adds this one.
    dashboard = json.loads(DASHBOARD.read_text())
    targets = [each for panel in dashboard["panels"] for each in panel["targets"]]
    assert targets
    for target in targets:
        query = target["expr"]
        used = {*re.findall(r"(\w+)(?:=~|!?=)", query), *re.findall(r"{{(\w+)}}", str(target))}
        used |= {x for each in re.findall(r"by \((.*?)\)", query) for x in each.split(", ")}
        names = re.findall(r"(\w+){", query)
        assert names
        assert all(used <= labels.get(name, set()) for name in names), query
    (variable,) = (x for x in dashboard["templating"]["list"] if x["type"] == "query")
    name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    assert label in labels[name]
