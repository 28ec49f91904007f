"""`nndriver exec` against `python` itself."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.interpreter.scripts import DIGITS
from tests.support.nets import built
from tests.support.service import NNDRIVER

EXEC = [*NNDRIVER, "exec"]


@pytest.fixture
def launch(tmp_path):
    """Writes files, and runs a command beside them, with `lib/site-packages` on its path."""

    def run(command, files=None):
        for name, source in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(source)
        paths = [str(tmp_path / "lib/site-packages"), os.environ.get("PYTHONPATH")]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        done = subprocess.run(
            command, cwd=tmp_path, env=variables, input="typed", capture_output=True, text=True
        )
        return done.returncode, done.stdout, done.stderr

    return run


INTROSPECT = """
import os, sys
print(sys.argv, sys.path, __name__, __file__, __spec__ and __spec__.name, sys.stdin.read())
print(os.environ["CUSTOMIZED"], "numpy" in sys.modules, "nndriver" in sys.modules)
if "--fail" in sys.argv:
    raise KeyError("its own")
sys.exit(7)
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["tools/my app.py", "--help", "-c", "x", "--", "-m", "--server", ""],
        ["tools/my app.py", "--fail"],
        ["-m", "tools.app", "-v"],
        ["absent.py"],
    ],
)
def test_a_script_cannot_tell_it_from_python(launch, arguments):
    files = {"tools/my app.py": INTROSPECT, "tools/app.py": INTROSPECT}
    files["lib/site-packages/sitecustomize.py"] = "import os; os.environ['CUSTOMIZED'] = 'yes'"
    expected = launch([sys.executable, *arguments], files)
    assert expected[0] in (1, 2, 7)
    assert launch([*EXEC, *arguments]) == expected


CLASSIFY = """
import json, multiprocessing, sys
import numpy as np
import ai_edge_litert.interpreter
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator
from ai_edge_litert.interpreter import *
from ai_edge_litert.tensor_buffer import TensorBuffer

def classify(_):
    interpreter = Interpreter(sys.argv[1], experimental_op_resolver_type=OpResolverType.AUTO)
    interpreter.allocate_tensors()
    interpreter.tensor(interpreter.get_input_details()[0]["index"])().fill(0.5)
    interpreter.invoke()
    scores = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    return type(interpreter).__module__, scores[0].tolist()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        ((kind, scores),) = pool.map(classify, [0])
    kinds = [kind, *(x.__module__ for x in (CompiledModel, TensorBuffer, load_delegate))]
    print(json.dumps([kinds, scores]))
"""


def test_children_get_ours_and_the_litert_backend_gets_the_real_one(launch):
    _, plain, _ = launch([sys.executable, "app.py", DIGITS], {"app.py": CLASSIFY})
    code, output, log = launch([*EXEC, "-v", "-c", "litert", "app.py", DIGITS])
    assert code == 0 and "digits.tflite: 4 on litert" in log
    (real, expected), (kinds, scores) = json.loads(plain), json.loads(output)
    assert {x.split(".")[0] for x in real} == {"ai_edge_litert"}
    assert {x.split(".")[0] for x in kinds} == {"nndriver"}
    assert scores == pytest.approx(expected, abs=1e-6)


EVERY_IMPORT = """
import importlib.util, library
assert importlib.util.find_spec("tflite_runtime")
import tensorflow as tf
import tflite_runtime.interpreter as tflite
from tensorflow.lite.python.interpreter import Interpreter, load_delegate
from nndriver import interpreter as ours

assert tf.lite.Interpreter is tflite.Interpreter is Interpreter is ours.Interpreter
assert tf.lite.experimental.load_delegate is tflite.load_delegate is ours.load_delegate
assert load_delegate is ours.load_delegate
assert tf.lite.experimental.OpResolverType is ours.OpResolverType
print(library.has_tensorflow)
print(tf.lite.TFLiteConverter())
"""
LIBRARY = {
    "lib/site-packages/library.py": "import importlib.util as u\n"
    "has_tensorflow = bool(u.find_spec('tensorflow'))"
}


@pytest.mark.skipif(bool(find_spec("tensorflow")), reason="TensorFlow is installed")
def test_without_tensorflow_a_script_has_a_stand_in_and_a_library_has_none(launch):
    code, output, log = launch([*EXEC, "app.py"], {"app.py": EVERY_IMPORT} | LIBRARY)
    assert (code, output) == (1, "False\n")
    assert "tensorflow.lite.TFLiteConverter is not available" in log and "Install Tensor" in log


def test_an_installed_tensorflow_keeps_the_rest_and_its_own_interpreter(launch):
    package = {
        "__init__.py": "import tensorflow.lite.python.lite\nfrom tensorflow._api.v2 import lite",
        "_api/v2/lite/__init__.py": "from . import experimental\n"
        "from tensorflow.lite.python.lite import Interpreter, TFLiteConverter",
        "_api/v2/lite/experimental/__init__.py": "load_delegate = OpResolverType = 0",
        "lite/python/interpreter.py": "Interpreter = load_delegate = 'real'",
        "lite/python/lite.py": "from . import interpreter\nfrom .interpreter import Interpreter\n"
        "def TFLiteConverter(): return Interpreter + interpreter.Interpreter",
    }
    files = {f"lib/site-packages/tensorflow/{name}": each for name, each in package.items()}
    result = launch([*EXEC, "app.py"], files | {"app.py": EVERY_IMPORT} | LIBRARY)
    assert result == (0, "True\nrealreal\n", "")


def test_options_that_cannot_work_are_refused(launch):
    assert "cannot go with --server" in launch([*EXEC, "-c", "a", "--server", "b", "app.py"])[2]
    assert "-I is not a script" in launch([*EXEC, "--", "-I", "app.py"])[2]


FORKS = """
import multiprocessing, sys
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from tflite_runtime.interpreter import Interpreter
from nndriver.backend.contract import DeviceType
from nndriver.compiler import choice
from nndriver_opencl import OpenCLBackend

start = OpenCLBackend.__init__
def start_as_a_gpu(self, *arguments):
    start(self, *arguments)
    self.device_type, self.automatic = DeviceType.GPU, True
OpenCLBackend.__init__ = start_as_a_gpu
choice.Chooser.choose = lambda self, *_, **__: choice.Choice(self._all)

inherited, compiled = Interpreter(sys.argv[1]), CompiledModel.from_file(sys.argv[1])
inherited.allocate_tensors()

def negate(x):
    buffers = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
    buffers[0][0].write(np.float32([x]))
    compiled.run_by_index(0, *buffers)
    results = buffers[1][0].read(1, np.float32).tolist()
    for interpreter in (inherited, Interpreter(sys.argv[1])):
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.float32([x]))
        interpreter.invoke()
        results += interpreter.get_tensor(1).tolist()
    return results

with multiprocessing.get_context("fork").Pool(1) as pool:
    print(negate(1), *pool.map(negate, [2]))
"""


def test_a_forked_child_leaves_the_gpu_and_says_so(launch, tmp_path, opencl_backend):
    (tmp_path / "net.tflite").write_bytes(built(lambda n: n.op("NEG", n.input((1,))))[0])
    code, output, log = launch([*EXEC, "-v", "app.py", "net.tflite"], {"app.py": FORKS})
    assert (code, output) == (0, "[-1.0, -1.0, -1.0] [-2.0, -2.0, -2.0]\n"), log
    assert log.count("1 on opencl") == log.count("1 on litert") == 3
    assert log.count("cannot use its parent's GPU") == 1
