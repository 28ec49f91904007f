"""Stock LiteRT with the delegate, against a real service."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

import nndriver
from nndriver.formats.tflite import schema
from nndriver.server.calls.delegate.builtin_data import LAYOUTS
from tests.formats.tflite import stateful
from tests.formats.tflite.cases import CASES
from tests.fuzz.seeds import RARE
from tests.support import delegate as driving
from tests.support import native
from tests.support.delegate import delegated, invoke, left_to_litert, partitions
from tests.support.litert import litert_stream, run_litert
from tests.support.models import assert_agree, noise
from tests.support.nets import FLOAT, INT32, VALID, Net, built
from tests.support.service import running_service, worker_of

pytestmark = native.needs_compiler

WITH_RESOURCES = ("accumulator", "branch", "loop")
RECURRENT = {name: x for name, x in stateful.STATEFUL.items() if name not in WITH_RESOURCES}
UNUSUAL = ("sparse", "four bits", "free batch", "box selection", "transposed with bias")
UNUSUAL += ("spectrum", "integer lstm")
PARTLY_SUPPORTED = ("opaque chain", "plain branch", "opaque lstm")
UNEVEN = {"strideW": 2, "strideH": 3, "padding": VALID, "fusedActivationFunction": 1}
DILATED = {"dilationWFactor": 1, "dilationHFactor": 2}


def uneven_windows(n):
    """No two members of a struct are equal in both axes, so a swap would show."""
    x = n.input((1, 9, 8, 2))
    plain, depthwise = n.weights(x, (2, 2, 3, 2)), n.weights(x, (1, 2, 3, 2), 3)
    return [
        n.op("CONV_2D", x, *plain, table="Conv2D", **UNEVEN, **DILATED),
        n.op("DEPTHWISE_CONV_2D", x, *depthwise, table="DepthwiseConv2D", **UNEVEN, **DILATED),
        n.op("MAX_POOL_2D", x, table="Pool2D", filterWidth=4, filterHeight=5, **UNEVEN),
        n.op(
            "TRANSPOSE_CONV", [1, 26, 17, 2], plain[0], x, to=FLOAT, table="TransposeConv", **UNEVEN
        ),
    ]


# One element type of each case is enough for its options, and some of each for the tensors.
WHOLE = (
    dict({name.rpartition("-")[0]: (name, x) for name, x in reversed(CASES.items())}.values())
    | {name: x for name, x in CASES.items() if name.startswith(("CONV_2D", "QUANTIZE", "ADD"))}
    | {name: RARE[name] for name in UNUSUAL}
    | RECURRENT
    | {"uneven windows": uneven_windows}
)


@contextmanager
def ready_service(*options):
    with running_service("--compute", "reference", *options) as (address, process):
        nndriver.connect(address, timeout=120).close()
        yield address, process


def load(address, **options):
    return load_delegate(str(native.library("delegate")), {"server": address, **options})


@pytest.fixture(scope="module")
def address():
    with ready_service() as (address, _):
        yield address


@pytest.fixture(scope="module")
def delegate(address):
    return load(address)


def assert_equal(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, wanted, strict=True)


def negation(n):
    return n.op("NEG", n.input((-1, 3)))


@pytest.mark.parametrize("name", WHOLE)
def test_the_service_sees_what_the_file_says(delegate, reference, name):
    content, inputs = built(WHOLE[name])
    interpreter = delegated(content, delegate)
    stream = reference.prepare(nndriver.Model.from_tflite(content)).stream()
    assert left_to_litert(interpreter) == []
    for _ in range(2):
        assert_equal(invoke(interpreter, inputs), stream.execute(inputs))


def test_a_layout_leaves_out_no_option_that_the_importer_could_use():
    # The first follows from the tensors. The second comes with a version that is declined.
    ignored = {"quantizedBiasType", "quantSpec", "inDataType", "outDataType"}
    for layout in LAYOUTS.values():
        fields = vars(getattr(schema, f"{layout.table}OptionsT")())
        assert fields.keys() - ignored == layout.members.keys(), layout.table


def test_tflite_runtime_2_14(address, reference, tmp_path):
    if not (python := os.environ.get("NNDRIVER_TFLITE_RUNTIME")):
        pytest.skip("NNDRIVER_TFLITE_RUNTIME does not name a Python that has tflite-runtime")
    files = {name: built(build) for name, build in WHOLE.items()}
    for number, (content, inputs) in enumerate(files.values()):
        (tmp_path / f"{number}.tflite").write_bytes(content)
        np.savez(tmp_path / f"{number}.in.npz", *inputs)
    command = [python, "-I", driving.__file__, native.library("delegate"), address, tmp_path]
    subprocess.run(command, check=True, env=os.environ | native.SANITIZER_ENVIRONMENT)
    for number, (name, (content, inputs)) in enumerate(files.items()):
        path = tmp_path / f"{number}.out.npz"
        assert path.exists(), name
        expected = reference.prepare(nndriver.Model.from_tflite(content)).execute(inputs)
        assert_equal(np.load(path).values(), expected)


def test_litert_keeps_and_resets_the_variables(delegate):
    content, inputs = built(stateful.sequence_lstm)
    interpreter = delegated(content, delegate)
    first = invoke(interpreter, inputs)
    assert not np.array_equal(invoke(interpreter, inputs)[0], first[0])
    interpreter.reset_all_variables()
    assert_equal(invoke(interpreter, inputs), first)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        *((name, driving.WITHOUT_XNNPACK) for name in (*WITH_RESOURCES, *PARTLY_SUPPORTED)),
        *((name, OpResolverType.AUTO) for name in PARTLY_SUPPORTED),
    ],
)
def test_litert_runs_the_rest(delegate, name, kernels):
    content, inputs = built((stateful.STATEFUL | RARE)[name])
    interpreter, judge = delegated(content, delegate, kernels), litert_stream(content)
    assert kernels is OpResolverType.AUTO or left_to_litert(interpreter)
    for sign in (1, -1, 1):
        given = [each * sign if each.dtype.kind == "f" else each ^ (sign < 0) for each in inputs]
        assert_agree(invoke(interpreter, given), judge(given))


@pytest.mark.parametrize(("stated", "wanted"), [((), [1, 1]), ((0,), [])])
def test_a_reshape_whose_shape_tensor_has_no_data(delegate, stated, wanted):
    def build(n):
        x, shape = n.op("NEG", n.input((1,))), n.tensor(stated, INT32)
        return n.op("RESHAPE", x, shape, table="Reshape", newShape=wanted)

    content, inputs = built(build)
    assert_equal(invoke(delegated(content, delegate), inputs), run_litert(content, inputs))


def test_resized_inputs(delegate):
    content, _ = built(RARE["free batch"])
    interpreter = delegated(content, delegate)
    for rows in (1, 5000, 2, 3, 4, 5, 1, 5):
        x = noise((rows, 2, 3))
        assert_equal(invoke(interpreter, [x]), [-x.reshape(rows, 6)])


def test_an_output_whose_shape_depends_on_values(address):
    content, _ = built(lambda n: n.op("TILE", n.input((2,)), n.input((1,), INT32, [1])))
    interpreter, x = delegated(content, load(address)), noise((2,))
    assert left_to_litert(interpreter) == []
    for count in (3, 100_000, 100_000, 1):  # The second outgrows the pool.
        assert_equal(invoke(interpreter, [x, np.int32([count])]), [np.tile(x, count)])


def widened(n, values):
    return n.op("DEQUANTIZE", n.constant(values, (np.float16, 0, 0)), to=FLOAT)


def split_in_two(n):
    """Weights for a later partition, for LiteRT's own operator, and for the caller."""
    weights = [widened(n, [1.0 + each, 2.0]) for each in range(3)]
    x = n.op("MATRIX_SET_DIAG", n.op("NEG", n.input((2, 2))), weights[0])
    return [n.binary("MUL", n.binary("ADD", x, weights[1]), weights[2]), weights[2]]


def test_each_partition_widens_its_own_weights(delegate):
    content, inputs = built(split_in_two)
    interpreter = delegated(content, delegate)
    assert left_to_litert(interpreter) == ["DEQUANTIZE", "MATRIX_SET_DIAG"]
    assert len(partitions(interpreter)) == 2
    assert_agree(invoke(interpreter, inputs), run_litert(content, inputs))


def test_a_node_that_the_service_finds_invalid_is_left_alone(delegate):
    def build(n):
        x = n.op("ABS", n.op("NEG", n.input((2,))))
        wrong = n.binary("ADD", n.constant(noise((2,))), n.constant(noise((3,))))
        return [n.op("EXP", x), wrong]

    interpreter = Interpreter(model_content=built(build)[0], experimental_delegates=[delegate])
    assert left_to_litert(interpreter) == ["ADD"]


def test_a_newer_version_of_an_operator_is_left_alone(delegate):
    def build(n):
        x = n.input((2, 6))
        return n.op("FULLY_CONNECTED", x, *n.weights(x, (3, 6)), table="FullyConnected")

    def left_at(version):
        net = Net()
        output = build(net)
        net.writer.root.operatorCodes[0].version = version
        return left_to_litert(delegated(net.to_bytes(output), delegate))

    assert (left_at(14), left_at(15)) == ([], ["FULLY_CONNECTED"])


def test_a_failed_run_names_its_cause_and_the_next_one_works(delegate):
    content, _ = built(lambda n: n.op("GATHER", n.input((4,)), n.input((1,), INT32, [0])))
    interpreter, x = delegated(content, delegate), noise((4,))
    with pytest.raises(RuntimeError, match="nndriver: .*index"):
        invoke(interpreter, [x, np.int32([9])])
    assert_equal(invoke(interpreter, [x, np.int32([2])]), [x[2:3]])


def test_threads_share_a_delegate(delegate):
    content, _ = built(negation)

    def run(seed):
        interpreter = delegated(content, delegate)
        for turn in range(30):
            x = noise((1 + seed, 3), seed=100 * seed + turn)
            assert_equal(invoke(interpreter, [x]), [-x])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(4)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_answers(delegate):
    interpreter = delegated(built(negation)[0], delegate)

    def negates(seed):
        arrays = (noise((1, 3), seed=seed + turn) for turn in range(100))
        return all(np.array_equal(invoke(interpreter, [x])[0], -x) for x in arrays)

    assert negates(0)
    if not (child := os.fork()):
        try:
            os._exit(not negates(1000))
        finally:
            os._exit(2)
    assert negates(2000)
    assert os.waitpid(child, 0)[1] == 0
    assert negates(3000)


def test_nothing_is_left_open(address):
    before = psutil.Process().num_fds()
    content, inputs = built(split_in_two)
    invoke(delegated(content, load(address, half="False")), inputs)
    assert psutil.Process().num_fds() <= before


def test_bad_options_and_no_service(address, tmp_path):
    with pytest.raises(ValueError, match="and not halve=1"):
        load(address, halve=1)
    with pytest.raises(ValueError, match="and not half=maybe"):
        load(address, half="maybe")
    with pytest.raises(ValueError, match="no service on this host"):
        load(f"unix:{tmp_path}/none")


def test_a_refused_node_a_restarted_worker_and_then_no_service():
    content, inputs = built(lambda n: n.op("EXP", n.op("ABS", n.op("NEG", n.input((3,))))))
    with ready_service("--unsupported-operations", "1") as (address, service):
        interpreter = delegated(content, load(address))
        assert left_to_litert(interpreter) == ["ABS"]
        expected = run_litert(content, inputs)
        assert_agree(invoke(interpreter, inputs), expected)
        (worker := worker_of(service)).kill()
        worker.wait(30)
        assert_agree(invoke(interpreter, inputs), expected)
        service.send_signal(signal.SIGTERM)
        service.wait(60)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="nndriver: no service on this host"):
                invoke(interpreter, inputs)


def test_only_the_entry_points_are_exported_and_only_libc_is_needed():
    library = native.library("delegate")
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", library], text=True)
    assert symbols.split() == ["tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate"]
    headers = subprocess.check_output(["objdump", "-p", library], text=True).splitlines()
    needed = [line.split()[1] for line in headers if "NEEDED" in line]
    allowed = ("libc.", "ld-linux", "libpthread.") + ("libasan.", "libubsan.") * native.IS_SANITIZED
    assert needed and all(each.startswith(allowed) for each in needed)
