"""A named model's batch sizes are ready before its first request."""

import json
import threading

import numpy as np
import tritonclient.grpc as triton

from nndriver.compiler.executable import Executable
from nndriver.server.models import named
from tests.support.inference import serving
from tests.support.models import Builder
from tests.support.service import eventually


def write(folder, operation="NEG"):
    b = Builder()
    (folder / "m.json").write_text(
        json.dumps(b.document(b.op(operation, b.input([1, 4], name="x"))))
    )


def rows_run(backend):
    return sorted(len(inputs[0]) for inputs in backend.seen)


def test_each_size_has_run_when_the_service_is_ready(local, backend, tmp_path):
    write(tmp_path)
    with serving(local, model_folder=tmp_path, max_batch=6) as (_, client):
        assert client.is_server_ready()
        assert rows_run(backend) == [1, 2, 4, 6]


def test_a_new_file_serves_only_when_its_sizes_have_run(local, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(named, "POLL_SECONDS", 0.02)
    write(tmp_path)
    with serving(local, model_folder=tmp_path, max_batch=4) as (_, client):
        write(tmp_path, "ABS")
        assert eventually(lambda: first_value(client) == 1)
        assert [size for size in rows_run(backend) if size > 1] == [2, 2, 4, 4]


def test_after_a_restart_the_model_serves_while_they_compile(local, backend, tmp_path, monkeypatch):
    may_compile, at_batch = threading.Event(), Executable.at_batch
    monkeypatch.setattr(Executable, "at_batch", lambda *x: may_compile.wait(60) and at_batch(*x))
    write(tmp_path)
    with serving(local, load=False, model_folder=tmp_path, max_batch=4) as (server, client):
        server.load_models(strict=False)
        assert client.is_server_ready()
        assert first_value(client) == -1
        assert rows_run(backend) == [1, 1]
        may_compile.set()
        assert eventually(lambda: rows_run(backend) == [1, 1, 2, 4])


def first_value(client):
    x = triton.InferInput("x", [1, 4], "FP32").set_data_from_numpy(np.ones((1, 4), np.float32))
    result = client.infer("m", [x])
    return result.as_numpy(result.get_response().outputs[0].name)[0, 0]
