"""Each script runs on LiteRT's Interpreter and on ours, and must see the same things."""

from functools import partial
from inspect import getmembers, signature

import numpy as np
import pytest
from ai_edge_litert import compiled_model
from ai_edge_litert import interpreter as litert_interpreter
from ai_edge_litert.interpreter import Interpreter as LiteRTInterpreter
from ai_edge_litert.interpreter import OpResolverType

import nndriver
from nndriver import interpreter as ours
from tests.formats.tflite.stateful import accumulator, sequence_lstm, two_signatures
from tests.interpreter.scripts import DIGITS, assert_same, failure, invoke
from tests.support.decoders import ROW, summing_file
from tests.support.models import noise
from tests.support.nets import FLOAT, INT8, VALID, built


def classify(make):
    interpreter = make(model_path=DIGITS, num_threads=2)
    yield interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.allocate_tensors()
    yield invoke(interpreter, noise((1, 15, 15, 1)))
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
        yield invoke(interpreter, noise(shape))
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
    yield interpreter.get_output_details(), invoke(interpreter, noise((1, 6, 5, 2)))


def resize_an_output(make):
    interpreter = make(model_path=DIGITS)
    (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(source["index"], np.array([4, 15, 15, 1]))
    interpreter.resize_tensor_input(target["index"], [4, 10], strict=True)
    interpreter.allocate_tensors()
    yield invoke(interpreter, noise((4, 15, 15, 1)))
    interpreter.set_tensor(source["index"], noise((4, 15, 15, 1), seed=1))
    interpreter.resize_tensor_input(target["index"], [2, 3])
    interpreter.allocate_tensors()
    interpreter.invoke()
    yield interpreter.get_tensor(target["index"])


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
    yield invoke(interpreter, *inputs)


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
        yield invoke(interpreter, *inputs), invoke(interpreter, *inputs)
        interpreter.reset_all_variables()
        yield invoke(interpreter, *inputs)
        interpreter.allocate_tensors()
        yield invoke(interpreter, *inputs)


def signatures(make):
    interpreter = make(model_content=built(two_signatures)[0])
    yield interpreter.get_signature_list(), failure(interpreter.get_signature_runner, "absent")
    add, negate = map(interpreter.get_signature_runner, ("add", "add_and_negate"))
    yield add.get_input_details(), negate.get_input_details()
    yield negate(amount=noise((2,))), negate(amount=noise((2,))), negate.get_output_details()
    yield failure(add, quantity=noise((2,))), failure(add)


def operators(make):
    for content in (built(sequence_lstm)[0], built(accumulator)[0], summing_file()):
        interpreter = make(model_content=content)
        yield interpreter._get_ops_details(), interpreter._get_full_signature_list()
        yield interpreter._get_tensor_details(1, 0), failure(interpreter._get_op_details, 99)


def intermediates(make):
    def branches(n):
        x = n.input((-1, 4, 4, 2))
        halves = n.constant(noise((2,)).astype(np.float16), (np.float16, 0, 0))
        summed = n.binary("ADD", n.conv(x, (2, 3, 3, 2)), n.op("DEQUANTIZE", halves, to=FLOAT))
        return n.op("RESHAPE", n.op("RELU", summed), [-1])

    for build, batch in ((branches, 1), (branches, 3), (accumulator, None)):
        content, inputs = built(build)
        interpreter = make(model_content=content, experimental_preserve_all_tensors=True)
        if batch:
            interpreter.resize_tensor_input(0, (batch, 4, 4, 2))
            inputs = [noise((batch, 4, 4, 2))]
        interpreter.allocate_tensors()
        yield interpreter.get_output_details(), invoke(interpreter, *inputs)
        for operator in interpreter._get_ops_details():
            for index, kind in zip(operator["outputs"], operator["result_types"], strict=True):
                if kind is not np.object_:
                    yield interpreter.get_tensor(index), interpreter._get_tensor_details(index, 0)


def intermediates_of_signatures(make):
    interpreter = make(model_content=summing_file(), experimental_preserve_all_tensors=True)
    yield interpreter._get_full_signature_list()
    yield interpreter.get_signature_runner("fill")(x=ROW, total=ROW), interpreter.get_tensor(3, 1)
    yield interpreter.get_signature_runner("step")(x=ROW, total=ROW, other=ROW)
    yield interpreter.get_tensor(5)


def preserved_state(make):
    content, inputs = built(sequence_lstm)
    interpreter = make(model_content=content, experimental_preserve_all_tensors=True)
    interpreter.allocate_tensors()
    states = interpreter._get_op_details(0)["inputs"][18:20]
    for _ in range(2):
        yield invoke(interpreter, *inputs), [*map(interpreter.get_tensor, states)]


@pytest.fixture(params=["default", "reference", "service"])
def make(request, monkeypatch):
    if request.param == "service":
        monkeypatch.setenv("NNDRIVER_SERVER", request.getfixturevalue("service"))
    return partial(
        nndriver.Interpreter, compute="reference" if request.param == "reference" else None
    )


@pytest.mark.parametrize(
    "script",
    [
        *(classify, resize, allocate_before_resizing, quantized, mistakes, variables),
        *(resize_an_output, signatures, large_tensors_of_a_signature),
        *(operators, intermediates, intermediates_of_signatures, preserved_state),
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
        invoke(interpreter, *inputs)
    interpreter.resize_tensor_input(0, [4])
    with pytest.raises(RuntimeError, match="ADD"):
        interpreter.allocate_tensors()


def test_its_failures_are_driver_errors_too():
    with pytest.raises(nndriver.DriverError, match="allocate_tensors"):
        nndriver.Interpreter(DIGITS).invoke()


def test_an_intermediate_tensor_that_is_not_preserved_names_the_option():
    interpreter = nndriver.Interpreter(DIGITS)
    interpreter.allocate_tensors()
    with pytest.raises(ValueError, match="experimental_preserve_all_tensors"):
        interpreter.get_tensor(interpreter._get_op_details(0)["outputs"][0])


def test_options_have_litert_s_names_and_positions():
    assert [(x.name, x.value) for x in ours.OpResolverType] == [
        (x.name, x.value) for x in OpResolverType
    ]
    theirs = list(signature(LiteRTInterpreter).parameters.values())
    assert list(signature(ours.Interpreter).parameters)[:6] == [x.name for x in theirs[:6]]
    by_position = ours.Interpreter(DIGITS, *(each.default for each in theirs[1:]))
    by_name = ours.Interpreter(DIGITS, **{each.name: each.default for each in theirs[1:]})
    assert by_position.num_subgraphs() == by_name.num_subgraphs() == 1


@pytest.mark.parametrize(
    "name", ["Interpreter", "SignatureRunner", "CompiledModel", "TensorBuffer"]
)
def test_it_has_every_public_method_with_litert_s_parameters(name):
    theirs = getattr(litert_interpreter, name, None) or getattr(compiled_model, name)
    for method, function in getmembers(theirs, callable):
        if not method.startswith("_"):
            wanted = list(signature(function).parameters)
            found = list(signature(getattr(getattr(ours, name), method)).parameters)
            assert found[: len(wanted)] == wanted


def test_another_delegate_is_announced_and_changes_no_result():
    delegate = ours.load_delegate("libedgetpu.so.1", {"device": "usb"})
    with pytest.warns(UserWarning, match="ignores delegates such as libedgetpu.so.1"):
        seen = list(classify(partial(ours.Interpreter, experimental_delegates=[delegate])))
    assert_same(seen, list(classify(LiteRTInterpreter)))


def test_its_own_delegate_chooses_the_service(service, monkeypatch, capsys):
    monkeypatch.setenv("NNDRIVER_COMPUTE", "reference")
    monkeypatch.setenv("NNDRIVER_VERBOSE", "1")
    delegate = ours.load_delegate("/opt/libnndriver_delegate.so", {"server": service})
    ours.Interpreter(DIGITS, experimental_delegates=[delegate]).allocate_tensors()
    assert "digits.tflite: 4 on litert" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:nndriver chooses")
def test_a_file_for_an_edge_tpu_says_what_to_use(make):
    content, _ = built(lambda n: n.op("custom:edgetpu-custom-op", n.input((2,))))
    advice = "compiled for an Edge TPU.*file that it was compiled from"
    with pytest.raises(ValueError, match=advice):
        make(model_content=content, experimental_delegates=[ours.load_delegate("libedgetpu.so")])
    with pytest.raises(RuntimeError, match=advice):
        make(model_content=content).allocate_tensors()


def test_custom_operators_are_not_loaded_without_a_warning():
    with pytest.warns(UserWarning, match="does not load custom operators"):
        ours.InterpreterWithCustomOps(["Registerer"], model_path=DIGITS)
