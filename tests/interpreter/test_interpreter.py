"""Each script runs on LiteRT's Interpreter and on ours, and must see the same things."""

from functools import partial
from importlib.resources import files

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter as LiteRTInterpreter
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from tests.formats.tflite.stateful import accumulator, sequence_lstm, two_signatures
from tests.support.decoders import summing_file
from tests.support.models import noise
from tests.support.nets import INT8, VALID, built
from tests.support.service import running_service

DIGITS = str(files("nndriver.demo") / "digits.tflite")


def run(interpreter, *arrays):
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def failure(call, *arguments, **keywords):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call(*arguments, **keywords)
    return isinstance(caught.value, ValueError)


def classify(make):
    interpreter = make(model_path=DIGITS, num_threads=2)
    yield interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.allocate_tensors()
    yield run(interpreter, noise((1, 15, 15, 1)))
    source, target = (
        each[0]["index"]
        for each in (interpreter.get_input_details(), interpreter.get_output_details())
    )
    interpreter.tensor(source)()[0] = noise((15, 15, 1), seed=1)
    interpreter.invoke()
    yield interpreter.tensor(target)().copy(), interpreter.get_tensor(source)
    yield (
        interpreter.get_tensor(0),
        interpreter.get_tensor_details()[0],
        interpreter.get_signature_list(),
    )


def resize(make):
    interpreter = make(
        model_content=built(lambda n: n.conv(n.input((-1, 5, 5, 2)), (3, 3, 3, 2), 2))[0]
    )
    for shape, strict in (((3, 5, 5, 2), True), ((1, 9, 4, 2), False), ((1, 5, 5, 2), True)):
        interpreter.resize_tensor_input(0, shape, strict=strict)
        interpreter.allocate_tensors()
        yield interpreter.get_input_details(), interpreter.get_output_details()
        yield run(interpreter, noise(shape))
    yield failure(interpreter.resize_tensor_input, 0, [1, 6, 5, 2], strict=True)


def allocate_before_resizing(make):
    def build(n):
        return n.conv(n.input((1, -1, -1, 2)), (3, 2, 2, 2), padding=VALID)

    interpreter = make(model_content=built(build)[0])
    interpreter.allocate_tensors()
    yield interpreter.get_input_details()
    interpreter.resize_tensor_input(0, (1, 6, 5, 2))
    interpreter.resize_tensor_input(interpreter.get_output_details()[0]["index"], (1, 7))
    yield interpreter.get_output_details(), failure(interpreter.invoke)
    interpreter.allocate_tensors()
    yield interpreter.get_output_details(), run(interpreter, noise((1, 6, 5, 2)))


def large_tensors_of_a_signature(make):
    interpreter = make(model_content=summing_file(width=2**14))
    x, other = noise((1, 2**14)), noise((1, 2**14), seed=1)
    first = interpreter.get_signature_runner("step")(total=x, x=x, other=other)
    yield interpreter.get_signature_runner("fill")(x=other, total=first["total"])
    source, target = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    yield interpreter.get_tensor(source["index"]), interpreter.get_tensor(target["index"])
    interpreter.set_tensor(source["index"], other)
    interpreter.tensor(target["index"])().fill(0)
    interpreter.invoke()
    yield x, first, interpreter.get_tensor(interpreter.get_output_details()[1]["index"])


def quantized(make):
    def build(n):
        x = n.input((1, 2, 2, 2), INT8)
        n.conv(x, (3, 1, 1, 2))
        return n.op("RESHAPE", x, [-1])

    content, inputs = built(build)
    interpreter = make(model_content=content)
    interpreter.allocate_tensors()
    yield interpreter.get_tensor_details()[:3], interpreter.get_output_details()
    yield run(interpreter, *inputs)


def mistakes(make):
    yield (
        failure(make),
        failure(make, model_path="absent.tflite"),
        failure(make, model_content=b"no model"),
    )
    interpreter = make(model_path=DIGITS)
    index, image = interpreter.get_input_details()[0]["index"], noise((1, 15, 15, 1))
    yield failure(interpreter.invoke), failure(interpreter.set_tensor, index, image)
    interpreter.allocate_tensors()
    for wrong in (image.astype(np.float64), image[0], image[:, 1:]):
        yield failure(interpreter.set_tensor, index, wrong)
    yield failure(interpreter.get_tensor, 999), failure(interpreter.get_signature_runner)
    interpreter.resize_tensor_input(index, [2, 15, 15, 1])
    yield failure(interpreter.invoke)


def variables(make):
    for build in (sequence_lstm, accumulator):
        content, inputs = built(build)
        interpreter = make(model_content=content)
        interpreter.allocate_tensors()
        yield run(interpreter, *inputs), run(interpreter, *inputs)
        interpreter.reset_all_variables()
        yield run(interpreter, *inputs)
        interpreter.allocate_tensors()
        yield run(interpreter, *inputs)


def signatures(make):
    interpreter = make(model_content=built(two_signatures)[0])
    yield interpreter.get_signature_list(), failure(interpreter.get_signature_runner, "absent")
    add, negate = map(interpreter.get_signature_runner, ("add", "add_and_negate"))
    yield add.get_input_details(), negate.get_input_details()
    yield negate(amount=noise((2,))), negate(amount=noise((2,))), negate.get_output_details()
    yield failure(add, quantity=noise((2,))), failure(add)


def assert_same(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_same([ours[key] for key in theirs], list(theirs.values()))
    elif isinstance(theirs, list | tuple):
        assert type(ours) is type(theirs)
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, np.ndarray):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)
    else:
        assert ours == theirs


@pytest.fixture(scope="module", params=["default", "reference", "service"])
def make(request):
    if request.param != "service":
        yield partial(
            nndriver.Interpreter, compute=None if request.param == "default" else "reference"
        )
        return
    with running_service("-c", "litert") as (address, _), pytest.MonkeyPatch.context() as patch:
        nndriver.connect(address, timeout=60).close()
        patch.setenv("NNDRIVER_SERVER", address)
        yield nndriver.Interpreter


@pytest.mark.parametrize(
    "script",
    [
        *(classify, resize, allocate_before_resizing, quantized, mistakes, variables),
        *(signatures, large_tensors_of_a_signature),
    ],
)
def test_the_same_script(make, script):
    # XNNPACK wants the shapes of variables stated, and these nets leave them out.
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    peer = partial(LiteRTInterpreter, experimental_op_resolver_type=plain)
    assert_same(list(script(make)), list(script(peer)))


def test_shapes_that_do_not_fit_fail_in_a_run_if_they_are_the_file_s_and_otherwise_at_once():
    content, inputs = built(lambda n: n.binary("ADD", n.input((2,)), [1.0, 2, 3]))
    interpreter = nndriver.Interpreter(model_content=content)
    interpreter.allocate_tensors()
    with pytest.raises(RuntimeError, match="ADD"):
        run(interpreter, *inputs)
    interpreter.resize_tensor_input(0, [4])
    with pytest.raises(RuntimeError, match="ADD"):
        interpreter.allocate_tensors()


def test_its_failures_are_driver_errors_too():
    with pytest.raises(nndriver.DriverError, match="allocate_tensors"):
        nndriver.Interpreter(DIGITS).invoke()
