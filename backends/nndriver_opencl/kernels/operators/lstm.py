"""The recurrence of an integer LSTM, with all its steps in one launch."""

import numpy as np

from nndriver.graph.decompositions.integer_sequences import step_values
from nndriver.graph.gate_tables import logistic_table, tanh_table
from nndriver.graph.integer_lstm import IntegerLstm
from nndriver.graph.ir import Node
from nndriver_opencl.kernels.writer import Kernel, KernelWriter

_INPUTS = (
    *("sums", "first_hidden", "first_cell", "recurrent", "peepholes"),
    *("norms", "biases", "projection", "projection_bias"),
)
_OTHER_LOCAL_BYTES = 1024


def steps_kernel(writer: KernelWriter, node: Node) -> Kernel:
    """A step's values are in local memory if they fit, and otherwise at the end of the output."""
    plan, (sums, hidden, cell, *_) = node.attributes_as(IntegerLstm), node.inputs
    (batch, width), units, is_wide = hidden.shape, cell.shape[1], sums.dtype == np.int64
    held = step_values(len(plan.gates), units, width)
    is_local = 2 * held + _OTHER_LOCAL_BYTES <= writer.hardware.local_bytes
    parameters = "int x, long total, long squares, int least"
    standardize = writer.render("standardize", count=units, least="least")
    return writer.finish(
        "lstm_steps",
        batch,
        writer.hardware.reducing_group_size,
        {"totals": ("long2", 3), "values": ("short", held if is_local else 1)},
        **dict(zip(_INPUTS, node.inputs, strict=True)),
        output=node.output,
        plan=plan,
        peepholed=[gate.name for gate in plan.gates if gate.peephole],
        steps=sums.shape[0] // batch,
        units=units,
        width=width,
        space="__local" if is_local else "__global",
        sync=f"barrier(CLK_LOCAL_MEM_FENCE{'' if is_local else ' | CLK_GLOBAL_MEM_FENCE'})",
        sum_type="long" if is_wide else "int",
        scaler="rescale_wide" if is_wide else "rescale",
        standardize=writer.function("standardize", "int", parameters, standardize, large=True),
        logistic=writer.constant(node, "logistic", logistic_table),
        gate_tanh=writer.constant(node, "gate", lambda: tanh_table(3)),
        cell_tanh=writer.constant(node, "cell", lambda: tanh_table(15 + plan.cell_exponent)),
    )
