"""Models that the service loads from files, and keeps up with."""

import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import numpy as np
import pytest
import tritonclient.grpc as triton

from nndriver import DriverError, ErrorStatus
from nndriver.cli.serve.model_options import model_files
from nndriver.server.models import named as named_models
from tests.support.inference import adding, await_ready, failing, serving, tensors
from tests.support.models import I32, Builder, refused
from tests.support.service import NNDRIVER, eventually, running_service

X = np.float32([1, 2, 3, 4])
DIGITS = (files("nndriver.demo") / "digits.tflite").read_bytes()


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(named_models, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(named_models, "RETRY_SECONDS", 0.02)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/add.json").write_text(adding(1))
    return tmp_path / "models"


def added(client, name="add", version=""):
    (amount,) = set(client.infer(name, tensors(x=X), version).as_numpy("y") - X)
    return amount


def index(client):
    return {each.name: each for each in client.get_model_repository_index().models}


def await_polls(client, folder):
    """Until the service has acted on all that happened before."""
    for is_there in (True, False):
        path = folder / "zz.json"
        path.write_text(adding(0)) if is_there else path.unlink()
        assert eventually(lambda wanted=is_there: client.is_model_ready("zz") == wanted)


def refused_document():
    b = Builder()
    return json.dumps(b.document(b.op("RSQRT", b.input([4], name="x"))))


def test_the_service_is_ready_once_warm_and_requests_wait_for_that(local, backend, folder):
    with (
        serving(local, load=False, model_folder=folder) as (server, client),
        ThreadPoolExecutor() as threads,
    ):
        early = threads.submit(added, client)
        with failing("DEADLINE_EXCEEDED", "Deadline"):
            client.get_model_metadata("add", client_timeout=0.1)
        backend.may_finish.clear()
        loading = threads.submit(server.load_models, strict=True)
        assert backend.running.wait(60)
        late = threads.submit(added, client)
        assert client.is_server_live() and not client.is_server_ready()
        assert not client.is_model_ready("add") and index(client)["add"].state == "LOADING"
        backend.may_finish.set()
        loading.result()
        assert client.is_server_ready() and early.result() == late.result() == 1
    assert [inputs[0].tolist() for inputs in backend.seen] == [[0] * 4, X.tolist(), X.tolist()]


def test_a_stop_ends_the_wait_for_a_model(local, folder):
    with serving(local, load=False, model_folder=folder) as (server, client):
        waits, settled = threading.Event(), server.named_models.settled
        server.named_models.settled = lambda *given: waits.set() or settled(*given)
        waiting = ThreadPoolExecutor().submit(added, client)
        assert waits.wait(60)
        server.stop()
        with failing("UNAVAILABLE", "stopping"):
            waiting.result()


def test_a_model_that_refuses_zeros_still_serves(reference, folder):
    b = Builder()
    result = b.op("RESHAPE", b.input([4], name="x"), b.input([2], I32, name="shape"))
    (folder / "reshape.json").write_text(json.dumps(b.document(result)))
    with serving(reference, model_folder=folder) as (_, client):
        result = client.infer("reshape", tensors(x=X, shape=np.int32([2, 2])))
        assert result.as_numpy("output_0").tolist() == [[1, 2], [3, 4]]


def test_only_a_first_start_fails_for_a_bad_file_or_a_missing_folder(local, tmp_path):
    path, folder = tmp_path / "model", tmp_path / "later"
    for content, cause in [
        (None, "No such file"),
        ("", "empty"),
        ("{", "neither a .tflite"),
        (refused_document(), "not to my taste"),
    ]:
        if content is not None:
            path.write_text(content)
        with (
            pytest.raises(DriverError, match=f"cannot load the model 'add' from {path}: .*{cause}"),
            serving(local, model_files={"add": path}),
        ):
            pass
    with refused(f"the model folder {folder}: No such"), serving(local, model_folder=folder):
        pass
    settings = {"model_files": {"add": path}, "model_folder": folder}
    with serving(local, load=False, **settings) as (server, client):
        server.load_models(strict=False)
        assert client.is_server_ready() and not client.is_model_ready("add")
        path.write_text(adding(1))
        folder.mkdir()
        (folder / "new.json").write_text(adding(2))
        assert eventually(lambda: client.is_model_ready("add") and client.is_model_ready("new"))
        assert (added(client), added(client, "new")) == (1, 2)


def test_what_a_folder_serves(reference, folder, caplog):
    for name in ("._add.json", ".#add.json", "add.json~", "#add.json#", "~$add.json", "a.json.tmp"):
        (folder / name).write_text("junk")
    (folder / os.fsdecode(b"\xff.json")).write_text(adding(0))
    (folder / "__MACOSX").mkdir()
    (folder / "net v1.2 é.TFLITE").write_bytes(DIGITS)
    (folder / "bad.tflite").write_bytes(DIGITS[:1000])
    (folder / "gone.json").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.tflite")
    (folder / "twice.tflite").write_bytes(DIGITS)
    (folder / "twice.json").write_text(adding(0))
    (given := folder.parent / "given").write_text(adding(7))
    with serving(reference, model_folder=folder, model_files={"add": given}) as (_, client):
        assert client.is_server_ready() and added(client) == 7
        assert {name: each.state for name, each in index(client).items()} == {
            **dict.fromkeys(("add", "net v1.2 é"), "READY"),
            **dict.fromkeys(("bad", "gone", "pipe", "twice"), "UNAVAILABLE"),
        }
        with failing("UNAVAILABLE", "'twice' is not ready: twice.json and twice.tflite claim one"):
            added(client, "twice")
        assert "damaged" in index(client)["bad"].reason
        assert str(folder) not in index(client)["bad"].reason
        (folder / "twice.tflite").unlink()
        await_polls(client, folder)
        assert added(client, "twice") == 0
    assert caplog.text.count("cannot load the model 'bad'") == 1
    assert caplog.text.count("add.json is ignored, since --model") == 1


def test_replacing_a_model_drops_no_request(local, backend, folder):
    done = threading.Event()

    def keep_calling():
        amounts = []
        while not done.is_set():
            amounts.append(added(client))
        return amounts

    with serving(local, model_folder=folder) as (server, client), ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_calling) for _ in range(3)]
        try:
            for amount in range(2, 6):
                if amount % 2:
                    (folder / "add.json").write_text(adding(amount))
                else:
                    (folder / "add.tmp").write_text(adding(amount))
                    (folder / "add.tmp").replace(folder / "add.json")
                assert eventually(lambda wanted=amount: added(client) == wanted)
        finally:
            done.set()
        for amounts in (each.result() for each in callers):
            assert amounts == sorted(amounts) and {*amounts} <= {1, 2, 3, 4, 5}
        assert eventually(lambda: len(server.models) == len(backend.alive) == 1)


def test_a_bad_new_file_leaves_the_old_model_serving(local, folder):
    with serving(local, model_folder=folder) as (_, client):
        for content, cause in [
            (b"", "empty"),
            (adding(2)[:-9].encode(), "neither a .tflite"),
            (DIGITS[: len(DIGITS) // 2], "damaged"),
            (refused_document().encode(), "not to my taste"),
        ]:
            (folder / "add.json").write_bytes(content)
            assert eventually(lambda cause=cause: cause in index(client)["add"].reason)
            assert client.is_model_ready("add") and added(client) == 1
        (folder / "add.json").write_text(adding(2))
        assert eventually(lambda: added(client) == 2)
        assert not index(client)["add"].reason


def test_a_load_that_lacked_memory_is_tried_again(local, folder, monkeypatch):
    def lacking(*_, **__):
        raise DriverError(ErrorStatus.RESOURCE_EXHAUSTED_TRANSIENT, "out of memory")

    with serving(local, model_folder=folder) as (_, client):
        with monkeypatch.context() as patch:
            patch.setattr(local, "compile", lacking)
            (folder / "add.json").write_text(adding(2))
            assert eventually(lambda: index(client)["add"].reason == "out of memory")
        assert eventually(lambda: added(client) == 2)


def test_removal(local, backend, folder, caplog):
    (given := folder.parent / "given.json").write_text(adding(7))
    with serving(local, model_folder=folder, model_files={"given": given}) as (_, client):
        given.unlink()
        away = folder.rename(folder.with_name("away"))
        assert eventually(lambda: "cannot read the model folder" in caplog.text)
        assert eventually(lambda: "No such file" in index(client)["given"].reason)
        assert added(client) == 1
        away.rename(folder)
        (folder / "add.json").unlink()
        assert eventually(lambda: "add" not in index(client) and len(backend.alive) == 1)
        with failing("NOT_FOUND", "unknown model 'add'"):
            added(client)
        assert added(client, "given") == 7


def test_a_swap_of_links_as_kubernetes_does_it(reference, tmp_path):
    def publish(amount):
        (data := tmp_path / f"..{amount}").mkdir()
        (data / "add.json").write_text(adding(amount))
        os.utime(data / "add.json", (0, 0))
        (tmp_path / "..data_tmp").symlink_to(data.name)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish(1)
    (tmp_path / "add.json").symlink_to("..data/add.json")
    given = model_files([f"given={tmp_path}/add.json"])
    with serving(reference, model_folder=tmp_path, model_files=given) as (_, client):
        assert list(index(client)) == ["add", "given"]
        publish(2)
        assert eventually(lambda: added(client) == added(client, "given") == 2)


def test_tritons_layout_serves_the_highest_version(reference, tmp_path):
    def publish(version):
        (tmp_path / f"add/{version}").mkdir(parents=True)
        (tmp_path / f"add/{version}/model.json").write_text(adding(version))

    publish(9)
    publish(10)
    (tmp_path / "add/config.pbtxt").write_text("")
    (tmp_path / "add/99").mkdir()
    with serving(reference, model_folder=tmp_path) as (_, client):
        assert client.get_model_metadata("add").versions == ["10"]
        assert added(client, version="10") == 10
        publish(11)
        assert eventually(lambda: client.is_model_ready("add", "11"))
        with failing("NOT_FOUND", "at version 11, not '10'"):
            added(client, version="10")


@pytest.mark.parametrize("options", [["net.tflite"], ["=net.tflite"], ["a="], ["a=x", "a=y"]])
def test_bad_options(options):
    with refused("--model (takes NAME=FILE|gives the name 'a' to two)"):
        model_files(options)


def test_the_command(folder):
    (given := folder.parent / "a=b.json").write_text(adding(7))
    options = ["--compute", "reference", "--model-folder", folder, "--model", f"given={given}"]
    with (
        running_service(*options) as (address, _),
        triton.InferenceServerClient(address) as client,
    ):
        await_ready(address)
        assert (added(client), added(client, "given")) == (1, 7)
    given.write_text("{")
    command = [*NNDRIVER, "serve", "--listen", "127.0.0.1:0", *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"INVALID_ARGUMENT: cannot load the model 'given' from {given}" in result.stderr
