"""How CPU time and memory grow when a service holds ten times as much of what its limits count.

python benchmarks/service_scaling.py --compute litert
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import graph_shapes
import grpc
import numpy as np
import typer
from measuring import show
from scaling import (
    FACTOR,
    LEAST_BYTES,
    LEAST_SECONDS,
    MOST_GROWTH,
    forget_the_peak,
    peak_bytes,
    timed,
)

import nndriver
from nndriver.client.device import Role
from nndriver.server.server import Server
from nndriver.server.settings import Settings
from nndriver.transport.address import Address
from nndriver.v1 import inference_pb2

_WARMING_COUNT = 2
_RECURRENT = graph_shapes.steps(5)


def _ones(prepared):
    return [np.ones(each.shape, each.dtype) for each in prepared.inputs]


def _prepared(device, content):
    return device.prepare(nndriver.Model.from_tflite(content))


def nesting(address, count):
    with nndriver.connect(address) as device:
        prepared = _prepared(device, graph_shapes.nest(count))
        prepared.execute(_ones(prepared))


def prepared_models(address, count):
    """Each is another file, and so also an entry of the store."""
    with nndriver.connect(address) as device:
        content = graph_shapes.chain(1)
        held = [_prepared(device, content + b"%9d%9d" % (count, at)) for at in range(count)]
        for each in held:
            each.execute(_ones(each))


def buffers(address, count):
    with nndriver.connect(address) as device:
        role = Role(_prepared(device, graph_shapes.chain(1)), 0)
        for each in [device.allocate([64], [role], []) for _ in range(count)]:
            each.release()


def streams(address, count):
    with nndriver.connect(address) as device:
        prepared = _prepared(device, _RECURRENT)
        for each in [prepared.stream() for _ in range(count)]:
            each.execute(_ones(prepared))


def queue_length(address, count):
    with nndriver.connect(address) as device:
        prepared = _prepared(device, graph_shapes.chain(1))
        for each in [prepared.execute_async(_ones(prepared)) for _ in range(count)]:
            each.result()


def sequences(address, count):
    request = inference_pb2.ModelInferRequest(
        model_name="recurrent", raw_input_contents=[bytes(64)]
    )
    request.inputs.add(name="tensor_0", datatype="FP32", shape=[1, 1, 16])
    with grpc.insecure_channel(address) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        for is_start in (True, False):
            request.parameters["sequence_start"].bool_param = is_start
            request.parameters["sequence_end"].bool_param = not is_start
            for number in range(count):
                request.parameters["sequence_id"].int64_param = number + 1
                infer(request.SerializeToString())


def sessions(address, count):
    devices = [nndriver.connect(address, shared_memory=False) for _ in range(count)]
    for each in [_prepared(device, graph_shapes.chain(1)) for device in devices]:
        each.execute(_ones(each))
    for device in devices:
        device.close()


# The smaller count. Ten times each is within its default limit.
COUNTS = {
    nesting: 3,
    prepared_models: 100,
    buffers: 1000,
    streams: 1000,
    queue_length: 100,
    sequences: 400,
    sessions: 30,
}


def measure(compute, work, count):
    """The seconds of the client and the service together, and the growth of their peak memory."""
    with tempfile.TemporaryDirectory() as folder, nndriver.open(compute) as device:
        (model := Path(folder, "recurrent.tflite")).write_bytes(_RECURRENT)
        settings = Settings(store_folder=Path(folder, "store"), model_files={"recurrent": model})
        address = f"unix:{folder}/nn.sock"
        with Server(device, Address.parse(address), settings) as server:
            server.load_models(strict=True)
            work(address, _WARMING_COUNT)
            before = forget_the_peak()
            return timed(work, address, count)[0], peak_bytes() - before


def main(
    compute: str = "litert",
    only: Annotated[str, typer.Option(help="Only the rows with this in their names.")] = "",
    repeats: Annotated[int, typer.Option(help="The least of these counts.")] = 3,
):
    os.environ.update(NNDRIVER_CPU_THREADS="1", NNDRIVER_CACHE_DIR="")
    rows = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
        for work, count in COUNTS.items():
            if only not in work.__name__:
                continue
            calls = [(compute, work, each) for each in (count, FACTOR * count)] * repeats
            small, large = np.reshape(fresh.starmap(measure, calls, 1), (repeats, 2, 2)).min(0)
            time, memory = (large / np.maximum(small, [LEAST_SECONDS, LEAST_BYTES])).tolist()
            rows.append(
                {
                    "of": work.__name__,
                    "count": f"{count} to {FACTOR * count}",
                    "ms": f"{small[0] * 1e3:.0f} to {large[0] * 1e3:.0f}",
                    "time": time,
                    "MB": f"{small[1] / 1e6:.1f} to {large[1] / 1e6:.1f}",
                    "memory": memory,
                }
            )
    show(rows)
    sys.exit(any(max(row["time"], row["memory"]) > MOST_GROWTH for row in rows))


if __name__ == "__main__":
    typer.run(main)
