"""Named models, while workers come and go."""

import json

import numpy as np
import tritonclient.grpc as triton

from tests.support.inference import adding, await_ready, failing, tensors
from tests.support.models import Builder
from tests.support.service import eventually

X = np.float32([1, 2, 3, 4])


def test_a_file_that_crashes_the_worker_ends_up_refused_and_the_others_serve(start, tmp_path):
    (folder := tmp_path / "models").mkdir()
    (folder / "good.json").write_text(adding(1))
    (given := tmp_path / "given.json").write_text(adding(2))
    service = start("--model-folder", folder, "--model", f"given={given}")
    given.unlink()  # Which would end a first start.
    b = Builder()
    (folder / "fatal.json").write_text(json.dumps(b.document(b.op("SIN", b.input([4])))))
    assert eventually(lambda: any("refused from now on" in each["event"] for each in service.log))
    await_ready(service.address)
    with triton.InferenceServerClient(service.address) as client:
        np.testing.assert_array_equal(client.infer("good", tensors(x=X)).as_numpy("y"), X + 1)
        with failing("UNAVAILABLE", "keeps crashing"):
            client.get_model_metadata("fatal")
        assert not client.is_model_ready("given")
