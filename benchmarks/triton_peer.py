"""A model for Triton's Python backend, which runs a .tflite file through LiteRT row by row."""

import json

import numpy as np
import triton_python_backend_utils as triton
from ai_edge_litert.interpreter import Interpreter


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        file, threads = (config["parameters"][key]["string_value"] for key in ("file", "threads"))
        self._interpreter = Interpreter(file, num_threads=int(threads))
        self._interpreter.allocate_tensors()
        (self._input,) = self._interpreter.get_input_details()
        (self._output,) = self._interpreter.get_output_details()

    def execute(self, requests):
        return [self._answer(each) for each in requests]

    def _answer(self, request):
        results = []
        for row in triton.get_input_tensor_by_name(request, self._input["name"]).as_numpy():
            self._interpreter.set_tensor(self._input["index"], row[None])
            self._interpreter.invoke()
            results.append(self._interpreter.get_tensor(self._output["index"]))
        output = triton.Tensor(self._output["name"], np.concatenate(results))
        return triton.InferenceResponse([output])
