"""Turns the subgraphs of a .tflite file into the HAL's, with variables as inputs and outputs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from nndriver.errors import invalid, located, require
from nndriver.formats.tflite.builder import SubgraphBuilder
from nndriver.formats.tflite.composites import Composites
from nndriver.formats.tflite.converters import CONVERTERS
from nndriver.formats.tflite.dataflow import overwrites_carried_value
from nndriver.formats.tflite.misread import check_opaque, litert_misreads
from nndriver.formats.tflite.narrow import is_narrow
from nndriver.formats.tflite.opaque import emit_file, emit_opaque
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers, text
from nndriver.formats.tflite.scope import Scope, SourceOperator, options_of
from nndriver.formats.tflite.survey import survey_of
from nndriver.formats.tflite.switch import emit_switch
from nndriver.formats.tflite.tensor_lists import emit_row_update, find_row_updates
from nndriver.formats.tflite.versions import NEWER
from nndriver.formats.tflite.weight_only import (
    emit_weight_only,
    only_read_as_weights,
    widen_constant,
    widens_constant,
)
from nndriver.model.extent import Extent, called_extent
from nndriver.model.subgraph import Subgraph, Variables
from nndriver.model.types import Lifetime, OperandType, Shape

_CALLS = {
    "CALL_ONCE": ("CallOnce", "initSubgraphIndex"),
    "STABLEHLO_COMPOSITE": ("StableHLOComposite", "decompositionSubgraphIndex"),
    "IF": ("If", "thenSubgraphIndex", "elseSubgraphIndex"),
    "STABLEHLO_CASE": ("StablehloCase", "branchSubgraphIndices"),
    "WHILE": ("While", "condSubgraphIndex", "bodySubgraphIndex"),
}
"""For each operator that calls subgraphs: its options table, and the fields that name them."""


@dataclass(frozen=True)
class Imported:
    """The parts of a `Model` that come from a .tflite file."""

    main: Subgraph
    referenced: tuple[Subgraph, ...]
    variables: Variables
    whole_file: Subgraph | None
    """The whole file as one opaque operation, or None where LiteRT would not run it alike."""


def import_file(file: TfliteFile, subgraph: int, input_shapes: Sequence[Shape] | None) -> Imported:
    file.charge.add(called_extent(subgraph, partial(_describe, file)).nbytes, "the model")
    survey = survey_of(file)
    try:
        imported = _Importer(file).main(subgraph, input_shapes)
        if survey.is_stateful or survey.is_risky_whole or not file.runs_alike_in_litert:
            return imported
        whole = _whole_file(file, subgraph, input_shapes, "it is the whole file")
        return replace(imported, whole_file=_typed_like(imported.main, whole))
    except NotModelled as reason:
        if survey.is_stateful:
            raise invalid(
                f"the model can neither be split ({reason}) nor run whole, as it has variables"
            ) from None
        try:
            whole = _whole_file(file, subgraph, input_shapes, str(reason))
            return Imported(whole, (), Variables(), None)
        except NotModelled as error:
            raise invalid(f"the model's inputs or outputs are not supported: {error}") from None


def _describe(file: TfliteFile, index: int) -> tuple[Extent, list[int]]:
    subgraph, calls = file.subgraph(index), list[int]()
    for operator in subgraph.operators or ():
        if (name := file.operator_name(operator)) in _CALLS:
            table, *fields = _CALLS[name]
            for value in (getattr(options_of(operator, table), field) for field in fields):
                calls += [value] if isinstance(value, int) else integers(value)
    return Extent(len(subgraph.operators or ()), len(subgraph.tensors or ())), calls


def _declare_inputs(scope: Scope, shapes: Sequence[Shape] | None) -> list[int]:
    tensors = integers(scope.source.inputs)
    require(shapes is None or len(shapes) == len(tensors), "there must be one shape for each input")
    inputs = [scope.declare_input(index) for index in tensors]
    for position, index in enumerate(inputs):
        tensor, operand = scope.tensor(tensors[position]), scope.builder.operands[index]
        if shapes is None:
            operand = replace(
                operand, shape=integers(tensor.shapeSignature) or operand.default_shape
            )
        else:
            operand = replace(operand, shape=shapes[position], default_shape=shapes[position])
        scope.builder.operands[index] = operand
    return inputs


class _Boundary(Scope):
    """Only LiteRT computes on these tensors, so a quantization that the model lacks is left out."""

    def tensor(self, index: int) -> Any:
        tensor = super().tensor(index)
        try:
            self.file.computed(tensor)
        except NotModelled:
            tensor = copy.copy(tensor)
            tensor.quantization = None
        return tensor


def _whole_file(
    file: TfliteFile, subgraph: int, input_shapes: Sequence[Shape] | None, reason: str
) -> Subgraph:
    scope = _Boundary(file, subgraph, SubgraphBuilder(), SubgraphBuilder())
    inputs = _declare_inputs(scope, input_shapes)
    outputs = [scope.write(index) for index in integers(scope.source.outputs)]
    choice = scope.builder.ints(subgraph) if subgraph else []
    emit_file(scope.builder, "MODEL", reason, file.content, choice + inputs, outputs)
    return scope.builder.finish(inputs, outputs)


def _typed_like(main: Subgraph, whole: Subgraph) -> Subgraph:
    """Gives the whole file's outputs `main`'s types, as files misstate a custom operator's."""
    operands = list(whole.operands)
    for own, index in zip(whole.outputs, main.outputs, strict=True):
        if operands[own].type is not main.operands[index].type:
            operands[own] = main.operands[index]
    return replace(whole, operands=tuple(operands))


class _Importer:
    def __init__(self, file: TfliteFile) -> None:
        self._file = file
        self._referenced: list[Subgraph] = []
        self._initializer = SubgraphBuilder()
        self._initialized_by: set[int] = set()
        self._composites = Composites()
        self._fixed: SubgraphBuilder | None = None
        """The main subgraph's, if its inputs have the fixed shapes that the file states."""

    def main(self, index: int, input_shapes: Sequence[Shape] | None) -> Imported:
        scope = self._scope(index, SubgraphBuilder())
        inputs = _declare_inputs(scope, input_shapes)
        builder = scope.builder
        stated = (integers(scope.tensor(each).shape) for each in integers(scope.source.inputs))
        if [builder.operands[each].shape for each in inputs] == list(stated):
            self._fixed = builder
        outputs = [scope.read(tensor) for tensor in self._run_through(scope)]
        written = builder.changed_variables()
        main = builder.finish(
            [*inputs, *builder.incoming.values()], outputs + [builder.variables[n] for n in written]
        )
        initial = self._initializer
        if initial.incoming:
            raise NotModelled("its initializer reads a variable that has no value")
        initializer = (
            initial.finish([], list(initial.variables.values())) if initial.variables else None
        )
        variables = Variables(
            tuple(builder.incoming), tuple(written), tuple(initial.variables), initializer
        )
        return Imported(main, tuple(self._referenced), variables, None)

    def _scope(self, index: int, builder: SubgraphBuilder) -> Scope:
        return Scope(self._file, index, builder, self._initializer)

    def _run_through(self, scope: Scope, is_callee: bool = False) -> tuple[int, ...]:
        """Converts the operators, and gives the output tensors."""
        structural = {
            "VAR_HANDLE": self._name_variable,
            "READ_VARIABLE": self._read_variable,
            "ASSIGN_VARIABLE": self._assign_variable,
            "CALL_ONCE": self._call_once,
            "STABLEHLO_COMPOSITE": self._composite,
            "IF": self._branch,
            "STABLEHLO_CASE": self._switch,
            "WHILE": self._loop,
        }
        weights = cache(partial(only_read_as_weights, scope))
        updates = find_row_updates(scope) if is_callee else {}
        slices = {index for each in updates.values() for index in each.slices}
        for position, table in enumerate(scope.source.operators or ()):
            source = SourceOperator(scope, table)
            result = next(iter(source.output_tensors), -1)
            with located(f"operator {position} ({source.name!r})"):
                if litert_misreads(source):
                    self._file.runs_alike_in_litert = False
                if result in slices or (widens_constant(source) and result in weights()):
                    scope.postponed[result] = source
                elif not (emit_row_update(source, updates.get(result)) or emit_weight_only(source)):
                    for index in scope.postponed.keys() & set(source.input_tensors):
                        self._convert(scope.postponed.pop(index))
                    structural.get(source.name, self._convert)(source)
        return integers(scope.source.outputs)

    def _convert(self, source: SourceOperator) -> None:
        if source.name not in CONVERTERS:
            what = "this version of the operator" if NEWER in source.name else "this operator"
            emit_opaque(source, f"nndriver does not model {what}")
            return
        # Weights of a type that the model lacks can still be widened at once.
        fallbacks = [widen_constant] if widens_constant(source) else []
        for convert in (CONVERTERS[source.name], *fallbacks):
            try:
                with source.builder.attempt():
                    return convert(source)
            except NotModelled as error:
                reason = str(error)
        check_opaque(source)
        emit_opaque(source, reason)

    def _name_variable(self, source: SourceOperator) -> None:
        options = source.options("VarHandle")
        name = f"resource:{text(options.container)!r}:{text(options.sharedName)!r}"
        source.scope.resources[source.output_tensors[0]] = name

    def _read_variable(self, source: SourceOperator) -> None:
        name, outputs = source.scope.resource(source.input_tensors[0]), source.outputs()
        source.builder.emit(
            "IDENTITY", [source.builder.variable(name, source.operand(outputs[0]))], outputs
        )

    def _assign_variable(self, source: SourceOperator) -> None:
        handle, value = source.input_tensors
        source.builder.variables[source.scope.resource(handle)] = source.scope.read(value)

    def _call_once(self, source: SourceOperator) -> None:
        index = source.options("CallOnce").initSubgraphIndex
        if index not in self._initialized_by:
            self._initialized_by.add(index)
            referenced = len(self._referenced)
            self._run_through(self._scope(index, self._initializer))
            if len(self._referenced) > referenced:
                raise NotModelled("its initializer has branches or loops")

    def _composite(self, source: SourceOperator) -> None:
        inner = self._scope(
            source.options("StableHLOComposite").decompositionSubgraphIndex, source.builder
        )
        if source.builder is self._fixed and self._composites.emit(source, inner):
            return
        for own, given in zip(integers(inner.source.inputs), source.input_tensors, strict=True):
            if is_narrow(*(origin := source.scope.origin(given))):
                inner.passed[own] = origin
            else:
                inner.operands[own] = source.scope.read(given)
        for outer, result in zip(source.output_tensors, self._run_through(inner), strict=True):
            source.builder.emit("IDENTITY", [inner.read(result)], [source.scope.write(outer)])

    def _branch(self, source: SourceOperator) -> None:
        options, (condition, *arguments) = source.options("If"), source.input_tensors
        callees = options.thenSubgraphIndex, options.elseSubgraphIndex
        self._call(source, callees, [source.scope.read(condition)], arguments)

    def _switch(self, source: SourceOperator) -> None:
        callees = integers(source.options("StablehloCase").branchSubgraphIndices)
        require(callees and source.input_tensors, "it needs an index and a branch")
        index, *arguments = source.input_tensors
        # LiteRT takes every subgraph of the file for a branch, and reads past the list of them.
        self._file.runs_alike_in_litert = False
        callees = callees if len(callees) > 1 else callees * 2
        self._call(source, callees, [source.scope.read(index)], arguments)

    def _loop(self, source: SourceOperator) -> None:
        options = source.options("While")
        if overwrites_carried_value(self._file.subgraph(options.bodySubgraphIndex)):
            self._file.runs_alike_in_litert = False
        self._call(
            source, (options.condSubgraphIndex, options.bodySubgraphIndex), [], source.input_tensors
        )
        for given, result in zip(source.input_tensors, source.output_tensors, strict=True):
            if source.scope.is_resource(result):
                source.scope.resources[result] = source.scope.resource(given)

    def _call(
        self,
        source: SourceOperator,
        callees: Sequence[int],
        leading: list[int],
        arguments: Sequence[int],
    ) -> None:
        """Emits IF or WHILE. Variables that a callee uses become extra arguments of all."""
        outer, builder, is_switch = source.scope, source.builder, source.name == "STABLEHLO_CASE"
        entered = [self._enter(index, outer, arguments) for index in callees]
        touched = {
            name: inner.operands[index]
            for inner, _, _ in entered
            for name, index in inner.variables.items()
        }
        places = []
        for position, (inner, inputs, results) in enumerate(entered):
            is_condition = source.name == "WHILE" and position == 0
            if is_condition and inner.changed_variables():
                raise NotModelled("a loop's condition writes a variable")
            written_only = inner.variables.keys() - inner.incoming.keys()
            final = [inner.variable(name, like) for name, like in touched.items()]
            for name in written_only:
                del inner.variables[name]
                inner.variable(name, touched[name])
            inputs += [inner.incoming[name] for name in touched]
            if is_switch:
                inputs.insert(0, inner.like(builder.operands[leading[0]], Lifetime.SUBGRAPH_INPUT))
            self._referenced.append(
                inner.finish(inputs, results if is_condition else results + final)
            )
            places.append(len(self._referenced) - 1)

        values = [outer.read(index) for index in arguments if not outer.is_resource(index)]
        values += [builder.variable(name, like) for name, like in touched.items()]
        outputs = [
            outer.write(index) for index in source.output_tensors if not outer.is_resource(index)
        ]
        builder.variables.update({name: builder.like(like) for name, like in touched.items()})
        outputs += [builder.variables[name] for name in touched]
        if is_switch:
            emit_switch(builder, self._referenced, places, [*leading, *values], outputs)
        else:
            references = [builder.constant(OperandType.SUBGRAPH, each) for each in places]
            builder.emit(source.name, [*leading, *references, *values], outputs)

    def _enter(
        self, index: int, outer: Scope, arguments: Sequence[int]
    ) -> tuple[SubgraphBuilder, list[int], list[int]]:
        """Imports a callee, and gives its builder, inputs and results. Resources are not passed."""
        inner, inputs = self._scope(index, SubgraphBuilder()), []
        for given, tensor in zip(arguments, integers(inner.source.inputs), strict=True):
            if outer.is_resource(given):
                inner.resources[tensor] = outer.resource(given)
            else:
                inputs.append(inner.declare_input(tensor))
        results = [
            inner.read(each)
            for each in self._run_through(inner, is_callee=True)
            if not inner.is_resource(each)
        ]
        return inner.builder, inputs, results
