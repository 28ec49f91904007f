"""Every released name, parameter, flag, metric and field is still there, with its meaning."""

import json
import urllib.request
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from nndriver.operators.attributes import Opaque

DOCUMENTED_MODEL_MEMBERS = ("load()", "from_dict()", "from_tflite()", "signatures")
# Only instances have it, so `application.py` checks it.
ON_INSTANCES = ("nndriver.PreparedModel.placement",)


@pytest.fixture(scope="module")
def surfaces(released, today, tmp_path_factory):
    then, names = released.run("surface.py"), tmp_path_factory.mktemp("surface") / "names.json"
    names.write_text(json.dumps(then["names"]))
    return then, today.run("surface.py", names)


def is_public(key):
    """A `Model` has fields for the driver's own use, which the docs do not list."""
    member = key.removeprefix("nndriver.Model")
    return member == key or member.lstrip(".") in DOCUMENTED_MODEL_MEMBERS


def accepts_the_same_calls(old, new, defaults_may_rise):
    """New parameters are optional, and come after those that could be given by position."""
    positions = [each["name"] for each in old if each["kind"].startswith("POSITIONAL")]
    added = {each["name"]: each for each in new}
    if [*added][: len(positions)] != positions:
        return False
    for then in old:
        now = added.pop(then["name"], {})
        if now.get("kind") not in (then["kind"], "POSITIONAL_OR_KEYWORD"):
            return False
        if "default" in then and then["default"] != now.get("default", ...):  # noqa: SIM102
            if not (defaults_may_rise and now.get("default", 0) > then["default"]):
                return False
    return all("default" in each or each["kind"].startswith("VAR") for each in added.values())


def is_kept(key, then, now):
    if key.endswith("()"):
        return accepts_the_same_calls(then, now, key == "nndriver.limits.Limits()")
    return then in (now, "an object")


@pytest.mark.parametrize(
    ("part", "example"),
    [
        ("python", "nndriver.runtime.backend.Workload.run_on_device()"),
        ("commands", "nndriver serve --listen"),
        ("protos", "nndriver.v1.Tensor.dtype"),
    ],
)
def test_nothing_released_is_gone_or_changed(surfaces, part, example):
    then, now = (each[part] for each in surfaces)
    assert example in then
    broken = {
        key: {"was": fact, "is": now.get(key, "gone")}
        for key, fact in then.items()
        if is_public(key)
        and key not in ON_INSTANCES
        and not (key in now and is_kept(key, fact, now[key]))
    }
    assert not broken, json.dumps(broken, indent=1)


def test_an_opaque_node_s_file_keeps_its_released_name():
    opaque = replace(Opaque(content=b"file"), working_bytes=7)
    assert opaque == Opaque(b"file", 7) and opaque.content == b"file"
    assert replace(opaque, content=b"other").content == b"other"


def test_the_comparison_of_parameters_notices_breaks():
    x = {"name": "x", "kind": "POSITIONAL_OR_KEYWORD"}
    y = {"name": "y", "kind": "POSITIONAL_OR_KEYWORD", "default": 1}
    assert accepts_the_same_calls([x], [x, y], False)
    assert accepts_the_same_calls([y], [y | {"default": 2}], True)
    assert not accepts_the_same_calls([y], [y | {"default": 0}], True)
    for new in ([x], [y, x], [x, y | {"default": 2}], [x, y | {"kind": "KEYWORD_ONLY"}]):
        assert not accepts_the_same_calls([x, y], new, False)
    assert not accepts_the_same_calls([y], [y, x], False)


def metrics_of(tree, models):
    """The type and the labels of each series, after a run of a model that may be batched."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    options = "-c", "reference", "--metrics", "127.0.0.1:0", "--max-batch", 4
    with tree.serving(*options) as service:
        tree.run("stored.py", "run_once", service.address, models)
        root = f"http://127.0.0.1:{service.logged('port')}"
        assert direct.open(f"{root}/readyz").status == direct.open(f"{root}/livez").status == 200
        families = text_string_to_metric_families(direct.open(f"{root}/metrics").read().decode())
    return {(x.name, family.type, *x.labels) for family in families for x in family.samples}


def test_every_metric_is_still_there(released, today, models):
    then, now = metrics_of(released, models), metrics_of(today, models)
    assert {"nndriver_run_seconds_count", "nndriver_batch_size_count"} <= {x[0] for x in then}
    assert not [old for old in then if not any({*old} <= {*new} for new in now)]
