"""Real files whose state is explicit: fed back on the device, against carrying it by hand."""

import numpy as np

import nndriver
from tests.engine.test_step_batches import Crowd
from tests.shared.data import DATA
from tests.shared.test_transformers import filled
from tests.support.decoders import token_at
from tests.support.models import assert_agree, noise


def decoder(signature):
    return nndriver.Model.from_tflite(filled("tiny_decoder_int8"), signature=signature)


def test_a_denoiser_carries_its_cells(device):
    model = nndriver.Model.load(DATA / "models/dtln_denoise_1_hybrid.tflite")
    plain, cells = device.prepare(model), np.zeros((1, 2, 128, 2), np.float32)
    stream = device.prepare(model, feedback={"Identity_1": "input_3"}).stream()
    for frame in np.abs(noise((4, 1, 1, 257))):
        mask, cells = plain.execute([frame, cells])
        assert_agree(stream.execute([frame]), [mask])


def test_a_decoder_goes_on_from_its_prefill(opencl, reference):
    prompt = [np.arange(64, dtype=np.int32)[None] * 7, np.arange(64, dtype=np.int32)]
    decode = opencl.prepare(decoder("decode"), feedback=True).stream()
    opencl.prepare(decoder("prefill_64"), feedback=True).stream(sharing=decode).execute(prompt)
    prefill, judge = (reference.prepare(decoder(each)) for each in ("prefill_64", "decode"))
    caches = prefill.execute(prompt + [np.zeros(x.shape, x.dtype) for x in prefill.inputs[2:]])
    for position in range(64, 68):
        logits, *caches = judge.execute(token_at(position, position) + caches)
        assert_agree(decode.execute(token_at(position, position)), [logits])


def test_a_decoder_s_streams_are_batched(opencl_backend, reference):
    crowd = Crowd({"opencl": opencl_backend}, reference, decoder("decode"), feedback=True)
    streams = crowd.join(4)
    for some in (streams, streams[1:], streams[:2], streams):
        assert crowd.together(some) == [len(some)]
