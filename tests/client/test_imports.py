"""A client loads neither OpenCL nor LiteRT."""

import json
import subprocess
import sys
from importlib.resources import files

from nndriver.server.settings import Settings
from tests.support.inference import adding
from tests.support.replica import Replica

DEMO = files("nndriver.demo")
CLIENT = """
import json, re, sys
import numpy as np
import nndriver

def note(step):
    names = [*sys.modules, *re.findall(r"[^/\\n]+\\.so", open("/proc/self/maps").read())]
    loaded[step] = sorted({x for x in names if re.search("litert|opencl|schema_py", x, re.I)})

def run(prepared):
    assert prepared.execute([np.ones(np.abs(x.shape), x.dtype) for x in prepared.inputs])

address, operation_list, tflite = sys.argv[1:]
loaded = {}
device = nndriver.connect(address)
run(device.open_model("digits"))
note("by name")
run(device.prepare(nndriver.Model.load(operation_list)))
note("operation list")
run(device.prepare(nndriver.Model.load(tflite)))
note("tflite")
print(json.dumps(loaded))
"""


def test_a_client_loads_only_the_schema_and_only_for_a_tflite_file(tmp_path):
    digits, operation_list = DEMO / "digits.tflite", tmp_path / "add.json"
    operation_list.write_text(adding(1))
    with Replica(Settings(model_files={"digits": digits})) as replica:
        replica.server.load_models(strict=True)
        arguments = map(str, (replica.address, operation_list, digits))
        output = subprocess.check_output([sys.executable, "-c", CLIENT, *arguments], timeout=60)
    assert json.loads(output) == {
        "by name": [],
        "operation list": [],
        "tflite": ["nndriver.formats.tflite.schema.schema_py_generated"],
    }
