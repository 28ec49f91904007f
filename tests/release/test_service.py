"""Today's client, against the released service."""

import nndriver
from tests.support.decoders import ROW, summing_file
from tests.support.models import assert_agree, refused


def test_options_that_it_would_ignore_are_refused(released, tmp_path):
    (path := tmp_path / "sum.tflite").write_bytes(summing_file())
    with (
        released.serving("-c", "reference", "--model", f"sum={path}") as service,
        nndriver.connect(service.address, 60, shared_memory=False) as device,
    ):
        model = nndriver.Model.load(path)
        plain = device.prepare(model)
        assert_agree(plain.execute([ROW] * 3)[1:2], [-2 * ROW])
        for options in ({"feedback": True}, {"outputs": ["y"]}):
            with refused("is too old for this call"):
                device.prepare(model, **options)
        with refused("is too old for this call"):
            device.open_model("sum", signature="fill")
