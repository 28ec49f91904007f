"""`verify` names the operation when a kernel is deliberately wrong."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from nndriver.cli import app
from nndriver_opencl.kernels.operators import elementwise
from nndriver_opencl.planning import schedule
from tests.formats.tflite.cases import spectrum
from tests.formats.tflite.stateful import branch, sequence_lstm
from tests.support.nets import FLOAT, INT8, built


def net(n, kind=FLOAT):
    """0 CONV_2D, 1 ABS, 2 DEPTHWISE_CONV_2D, 3 CONV_2D, 4 ADD."""
    x = n.op("ABS", n.conv(n.input((1, 6, 6, 4), kind), (4, 3, 3, 4)))
    return n.binary("ADD", n.conv(n.depthwise(x, (3, 3, 4)), (4, 1, 1, 4)), x)


def transform(n):
    return spectrum(n, (1, 64), [1, 64])


@pytest.fixture
def verify(opencl, tmp_path):
    def run(build, *options):
        (tmp_path / "net.tflite").write_bytes(built(build)[0])
        return CliRunner().invoke(
            app, ["verify", str(tmp_path / "net.tflite"), "-c", "opencl", *options]
        )

    return run


def departure(verify, build=net):
    result = verify(build, "--json")
    assert result.exit_code == 1
    found = json.loads(result.stdout)["departure"]
    return found["stage"], found["operation"], found["type"]


@pytest.mark.parametrize("build", [net, lambda n: net(n, INT8), sequence_lstm, branch, transform])
def test_sound_kernels_pass(verify, build):
    result = verify(build, "--json")
    assert result.exit_code == 0, result.output
    checks = json.loads(result.stdout)["checks"]
    assert checks[-1]["stage"] == "plan"
    assert (checks[-1]["bound"] is None) == (build is branch)  # A comparison may tip either way.


def test_a_wrong_operator_and_not_what_follows_it(verify, monkeypatch):
    monkeypatch.setitem(elementwise.EXPRESSIONS, "ABS", lambda writer, node: "fabs(a) * 1.001f")
    assert departure(verify) == ("operation", 1, "ABS")
    assert "operation 1 (ABS) departs from the reference on opencl" in verify(net).stdout


def test_one_step_on_one_element_of_an_integer_model(verify, monkeypatch):
    right = elementwise.EXPRESSIONS["ADD"]
    monkeypatch.setitem(
        elementwise.EXPRESSIONS, "ADD", lambda *given: f"{right(*given)} ^ (i == 77)"
    )
    assert departure(verify, lambda n: net(n, INT8)) == ("operation", 4, "ADD")


def test_a_kernel_that_is_wrong_only_when_fused(verify, monkeypatch):
    right = elementwise.EXPRESSIONS["ADD"]
    monkeypatch.setitem(
        elementwise.EXPRESSIONS,
        "ADD",
        lambda writer, node: "a" if writer.group.anchor else right(writer, node),
    )
    assert departure(verify) == ("kernel", 4, "ADD")


def test_a_plan_that_is_wrong_though_every_kernel_is_right(verify, monkeypatch):
    right = schedule.lay_out

    def in_the_wrong_order(kernels, *rest):
        plan = right(kernels, *rest)
        return replace(plan, kernels=plan.kernels[::-1])

    monkeypatch.setattr(schedule, "lay_out", in_the_wrong_order)
    assert departure(verify) == ("plan", 2, "DEPTHWISE_CONV_2D")
