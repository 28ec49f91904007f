"""Finds where a backend first departs from the reference.

Each operation, and then each fused kernel, runs on the reference's own inputs, so that drift is
never blamed on what comes later. Last, the whole plan runs as it does for a user.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from warnings import warn

import numpy as np

from nndriver.backend.discovery import Backends
from nndriver.compiler.context import WHOLE_GRAPH, RunContext, Stopwatch
from nndriver.compiler.executable import Executable, initial_variables, variable_inputs
from nndriver.compiler.runner import Runner
from nndriver.engine.inputs import checked_inputs
from nndriver.errors import DriverError, only_driver_errors
from nndriver.formats.model import Model
from nndriver.graph.validation import ValidSubgraph, validate
from nndriver.interface import Inputs
from nndriver.model.narrow import widen
from nndriver.model.subgraph import Operand, Subgraph
from nndriver.model.types import Array, Lifetime, OperandType
from nndriver.operators import recurrent

FLOAT32_ERROR, FLOAT16_ERROR, _HYBRID_ERROR = 1e-4, 5 * 2**-10, 2e-2
_DEVIATIONS = 6
_STEPPED = (
    *("ROUND", "FLOOR", "CEIL", "FLOOR_DIV", "FLOOR_MOD", "SIGN", "ATAN2"),
    "TFLITE_DETECTION_POSTPROCESS",
)
_UNUSED = Operand(OperandType.TENSOR_FLOAT32, None, Lifetime.TEMPORARY_VARIABLE)


@dataclass(frozen=True)
class Check:
    """How far some operations on a backend are from the reference, and how far they may be."""

    stage: str
    """One of: operation, kernel, plan."""
    operations: tuple[int, ...]
    backend: str
    error: float
    """For floats, the largest difference over the largest value. For integers, steps."""
    bound: float | None
    """None where correct backends may drift apart without limit, so that it is only reported."""

    @property
    def passed(self) -> bool:
        return self.bound is None or self.error <= self.bound


def difference(actual: Array, expected: Array, least_magnitude: float = 0.0) -> float:
    if actual.shape != expected.shape:
        return np.inf
    if expected.dtype.kind not in "fciu":
        return float(np.any(actual != expected))
    if expected.dtype.kind in "iu":
        return float(
            np.max(
                np.maximum(actual, expected).astype(np.uint64)
                - np.minimum(actual, expected).astype(np.uint64),
                initial=0,
            )
        )
    finite = np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    wanted = expected[finite].astype(np.result_type(expected, np.float64))
    gap = float(np.nan_to_num(np.abs(actual[finite] - wanted), nan=np.inf).max(initial=0))
    return gap / max(float(np.abs(wanted).max(initial=0)), least_magnitude, 1e-30)


def telling_inputs(model: Model, judges: Backends, blanks: list[Array]) -> list[Array]:
    """Puts legal numbers other than 0 in the inputs of plain integers, if it finds any.

    Tokens, positions and masks of zeros would leave attention with one key, or with none.
    """
    operands = (model.main.operands[index] for index in model.inputs)
    are_plain = [each.type.dtype.kind in "iu" and not each.type.is_quantized for each in operands]
    if not any(are_plain) or validate(model).callees:  # Other numbers could keep a loop going.
        return blanks
    executable = Executable(model, judges)
    for first, period in ((5, 100), (1, 1)):
        inputs = [
            np.asarray(first + np.arange(x.size).reshape(x.shape) % period, x.dtype) if plain else x
            for x, plain in zip(blanks, are_plain, strict=True)
        ]
        with suppress(DriverError):
            outputs = executable.run(inputs, RunContext())
            if all(x.dtype.kind != "f" or np.isfinite(x).all() for x in outputs):
                return inputs
    return blanks


class Verifier:
    """Compares a model on the given backends with the reference, for one set of inputs."""

    def __init__(
        self, model: Model, backends: Backends, judges: Backends, inputs: Inputs, half: bool = False
    ) -> None:
        """`judges` is the reference, then whatever runs the operations that it lacks."""
        self._model, self._valid, self._backends, self._judges = (
            model,
            validate(model),
            backends,
            judges,
        )
        self._main, self._half = model.main, half
        self.inputs = checked_inputs([model.main.operands[i] for i in model.inputs], inputs)
        self._executable = Executable(model, backends, half)
        state = variable_inputs(model, initial_variables(model, judges, warn))
        self._values = dict(zip(model.main.inputs, [*self.inputs, *state], strict=True))
        self._constant = set(self._valid.constants().shapes)

    def checks(
        self, track: Callable[[Sequence[tuple[int, ...]], str], Iterable[tuple[int, ...]]]
    ) -> Iterator[Check]:
        """Checks each operation, then each fused kernel, then the whole. `track` shows progress."""
        with only_driver_errors():
            singles = [(position,) for position in range(len(self._main.operations))]
            for (position,) in track(singles, "Operations"):
                yield from self._check_operation(position)
            stopwatch = Stopwatch(per_kernel=True)
            outputs = self._executable.run(self.inputs, RunContext(stopwatch=stopwatch))
            timing = self._executable.timing(stopwatch, 0)
            kernels = [each.operations for each in timing.kernels if each.name != WHOLE_GRAPH]
            for group in track(self._fused_groups(kernels), "Kernels"):
                yield self._compare("kernel", group, self._run(group, self._backends)[0])
            yield self._check_plan(dict(zip(self._model.outputs, outputs, strict=True)))

    def outputs(self) -> list[Array]:
        """The model's outputs on the backends, as a user gets them."""
        with only_driver_errors():
            return self._executable.run(self.inputs, RunContext())

    def has_only_nan_outputs(self) -> bool:
        """After the checks: whether they have compared nothing but NaN at the model's outputs."""
        outputs = [
            each for index in self._model.outputs if (each := self._values[index]) is not None
        ]
        return all(x.dtype.kind == "f" and x.size and np.isnan(x).all() for x in outputs)

    def _check_operation(self, position: int) -> Iterator[Check]:
        operation = self._main.operations[position]
        expected, judge = self._run([position], self._judges)
        self._values.update(expected)
        if self._constant.issuperset(operation.inputs):
            self._constant.update(operation.outputs)
        if self._executable.placement[position] != judge:
            # A file that runs whole may hold an operation that its backend cannot take alone.
            actual, runs_on = self._run([position], self._backends | self._judges)
            if runs_on != judge:
                yield self._compare("operation", (position,), actual)

    def _check_plan(self, outputs: dict[int, Array]) -> Check:
        everything = tuple(range(len(self._main.operations)))
        whole = self._compare("plan", everything, outputs)
        if whole.passed:
            return whole
        low, high = 0, len(everything)  # Bisects for the shortest prefix that already fails.
        while high - low > 1:
            middle = (low + high) // 2
            check = self._compare(
                "plan", everything[:middle], self._run(everything[:middle], self._backends)[0]
            )
            low, high, whole = (middle, high, whole) if check.passed else (low, middle, check)
        return whole

    def _fused_groups(self, kernels: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """Each kernel's operations, with those between them that graph passes have removed."""
        operations, running = self._main.operations, {each for kernel in kernels for each in kernel}
        writers = {
            index: p for p, operation in enumerate(operations) for index in operation.outputs
        }
        groups = []
        for kernel in kernels:
            members = list(kernel)
            for position in members:
                sources = {
                    writers[index] for index in operations[position].inputs if index in writers
                }
                members += sources - running - set(members)
            groups.append(tuple(sorted(members)))
        return [group for group in dict.fromkeys(groups) if len(group) > 1]

    def _run(self, positions: Collection[int], backends: Backends) -> tuple[dict[int, Array], str]:
        """Runs operations alone on the reference's values. Also gives the last one's backend."""
        part = self._isolated(positions)
        runner = Runner(part, backends, warn, self._half and backends is not self._judges)
        results = runner.run([self._values[index] for index in part.subgraph.inputs], RunContext())
        return dict(zip(part.subgraph.outputs, results, strict=True)), runner.placement[-1]

    def _isolated(self, positions: Collection[int]) -> ValidSubgraph:
        main, valid = self._main, self._valid
        operations = tuple(main.operations[position] for position in positions)
        written = [index for operation in operations for index in operation.outputs]
        read = dict.fromkeys(index for operation in operations for index in operation.inputs)
        members = set(positions)
        # Operands keep their numbers, so that the operations' bindings still hold.
        operands, inputs = [_UNUSED] * len(main.operands), []
        for index in (*read, *written):
            operands[index] = main.operands[index]
        for index in (each for each in read if each in self._values and each not in written):
            value = self._values[index]
            shape = None if value is None else value.shape
            operands[index] = replace(operands[index], shape=shape, default_shape=shape)
            if value is not None and index in self._constant and not operands[index].type.is_opaque:
                operands[index] = replace(
                    operands[index], lifetime=Lifetime.CONSTANT_COPY, data=value.tobytes()
                )
            else:
                inputs.append(index)
        outputs = (
            index
            for index in written
            if index in main.output_positions
            or index not in read
            or not members.issuperset(main.readers[index])
        )
        return ValidSubgraph(
            Subgraph(operands, operations, tuple(inputs), tuple(outputs)),
            tuple(valid.bindings[position] for position in positions),
            valid.extended,
            {i: valid.callees[p] for i, p in enumerate(positions) if p in valid.callees},
        )

    def _compare(self, stage: str, positions: tuple[int, ...], actual: dict[int, Array]) -> Check:
        """The check of the output that is furthest past its bound."""
        names = dict.fromkeys(self._executable.placement[position] for position in positions)
        last = self._main.operations[positions[-1]]
        # A sum can cancel to almost nothing, and keep the rounding of its terms.
        terms = [self._values.get(index) for index in last.inputs[:1]]
        least = 1e-3 * max((_magnitude(each) for each in terms if each is not None), default=0.0)
        checks = []
        for index, array in actual.items():
            expected = self._values[index]
            assert expected is not None
            bound = self._bound(self._ancestors(index, positions), self._main.operands[index])
            checks.append(
                Check(stage, positions, ",".join(names), difference(array, expected, least), bound)
            )
        return max(checks, key=lambda check: (not check.passed, check.error))

    def _ancestors(self, index: int, positions: tuple[int, ...]) -> list[int]:
        needed, found = {index}, []
        for position in reversed(positions):
            if needed.intersection(self._main.operations[position].outputs):
                needed.update(self._main.operations[position].inputs)
                found.append(position)
        return found

    def _bound(self, positions: list[int], output: Operand) -> float | None:
        exact = all(self._backends[self._executable.placement[p]].exact_integers for p in positions)
        kinds = [self._kind(position) for position in positions]
        is_float, alone = output.type.dtype.kind in "fc", len(kinds) == 1
        if "opaque" in kinds or (not alone and ("stepped" in kinds or "hybrid" in kinds)):
            return None
        if not alone and not exact and "quantized" in kinds:
            return None
        if self._half and "stepped" in kinds:
            return None
        if self._half and is_float and "hybrid" not in kinds:
            # The reference does not round, so each operation adds its own independent error.
            return FLOAT16_ERROR * math.sqrt(max(len(kinds), 1))
        if is_float:
            halves = any(
                self._main.operands[i].type.dtype == np.float16
                for p in positions
                for i in self._main.operations[p].outputs
            )
            if "hybrid" in kinds:
                return max(_HYBRID_ERROR, self._rounding_error(positions[0]))
            return FLOAT16_ERROR if halves else FLOAT32_ERROR
        return 1 if output.type.is_quantized and not exact else 0

    def _rounding_error(self, position: int) -> float:
        """What rounding a product's data to 8 bits can add. One outlier coarsens its whole row."""
        operation = self._main.operations[position]
        if operation.type != "WEIGHT_ONLY_FULLY_CONNECTED":
            return 0.0
        facts, result = self._valid.constants(), self._values[operation.outputs[0]]
        facts.learn({i: self._values[i] for i in operation.inputs if i in self._values})
        data = facts.values.get(operation.inputs[0])
        options = getattr(self._valid.resolve(position, facts), "attributes", None)
        if data is None or result is None or not (options and options.may_round_data):
            return 0.0
        stored = (facts.values.get(index, np.zeros(0)) for index in operation.inputs[1:4])
        weights = widen(options.encoding, options.depth, *stored)
        step = (data.max(initial=0) - data.min(initial=0)) / 255
        # Each element's error is uniform within a step, and an output is their weighted sum.
        deviation = step / math.sqrt(12) * np.linalg.norm(weights, axis=1).max()
        bound = _DEVIATIONS * float(deviation) / max(_magnitude(result), 1e-30)
        return bound if math.isfinite(bound) else 0.0

    def _kind(self, position: int) -> str:
        """How the operation passes on a small error in its inputs."""
        binding = self._valid.bindings[position]
        assert binding is not None
        inputs = [self._main.operands[i] for _, i in binding.data]
        present = [each.type for each in inputs if each.lifetime is not Lifetime.NO_VALUE]
        result = self._main.operands[binding.outputs[-1]].type
        from_floats = any(kind.dtype.kind == "f" for kind in present)
        if binding.operator.name == "OPAQUE":
            return "opaque"
        if binding.operator.runs_alone:
            return "plain"
        is_hybrid = from_floats and any(kind.is_quantized for kind in present)
        if is_hybrid or binding.operator.name == "WEIGHT_ONLY_FULLY_CONNECTED":
            # LiteRT rounds the data to 8 bits, as every backend does in a recurrent layer.
            is_litert = self._backends[self._executable.placement[position]].runs_tflite
            return "hybrid" if is_litert or binding.operator in recurrent.OPERATORS else "plain"
        if (
            from_floats
            and not binding.operator.reads_only_shapes
            and (result.dtype.kind not in "fc" or binding.operator.name in _STEPPED)
        ):
            return "stepped"
        return "quantized" if result.is_quantized else "plain"


def _magnitude(array: Array) -> float:
    return (
        float(np.abs(array[np.isfinite(array)]).max(initial=0)) if array.dtype.kind == "f" else 0.0
    )
