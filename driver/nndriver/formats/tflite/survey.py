"""What holds for a whole .tflite file, worked out once for all of its signatures."""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from nndriver.formats.tflite.dataflow import check_order, has_folded_output, wrongly_overwritten
from nndriver.formats.tflite.reader import Tables, TfliteFile


class Survey(NamedTuple):
    is_stateful: bool
    """It cannot run whole, since LiteRT would keep the state itself."""
    is_risky_whole: bool
    """LiteRT may return stale memory for it, so it is taken apart if it can be."""


_surveys: WeakKeyDictionary[Tables, Survey] = WeakKeyDictionary()


def survey_of(file: TfliteFile) -> Survey:
    """Refuses a file in which any subgraph reads a tensor before it is written."""
    if file.tables not in _surveys:
        for each in file.root.subgraphs:
            check_order(each)
        names = file.operator_names()
        tensors = (tensor for each in file.root.subgraphs for tensor in each.tensors or ())
        has_resources = any(name.startswith("VAR_HANDLE") for name in names)
        _surveys[file.tables] = Survey(
            has_resources or any(tensor.isVariable for tensor in tensors),
            # LiteRT's box selection leaves an earlier run's results in the slots that stay empty.
            "custom:TFLite_Detection_PostProcess" in names
            or _has_folded_output(file)
            or any(any(wrongly_overwritten(x, file.operator_name)) for x in file.root.subgraphs),
        )
    return _surveys[file.tables]


def _has_folded_output(file: TfliteFile) -> bool:
    """XNNPACK and LiteRT's IF can leave such an output unwritten. Taken apart, it is a constant.

    In a callee, LiteRT also folds what comes from shapes alone.
    """

    def reads_values(operator: Any) -> bool:
        return file.operator_name(operator) not in ("SHAPE", "RANK")

    entries = {each.subgraph for each in file.signatures.values()} or {0}
    return any(
        has_folded_output(each, bool if index in entries else reads_values)
        for index, each in enumerate(file.root.subgraphs)
    )
