"""Makes a file's intermediate tensors outputs, which no backend fuses away.

The result is an ordinary file, so it runs on any backend and in a service.
"""

from typing import Any

from nndriver.formats.tflite import schema
from nndriver.formats.tflite.copying import copy_of
from nndriver.formats.tflite.reader import NotModelled, TfliteFile, integers
from nndriver.model.content import Content


def with_all_outputs(file: TfliteFile) -> Content:
    """In the main subgraph and in each signature's, the new outputs follow the file's own."""
    writer = copy_of(file)
    root = writer.root
    for index in {0, *(each.subgraph for each in file.signatures.values())}:
        added = _intermediates(file, file.subgraph(index))
        root.subgraphs[index].outputs = [*integers(file.subgraph(index).outputs), *added]
        for signature in root.signatureDefs:
            if signature.subgraphIndex == index:
                named = (schema.TensorMapT(f"intermediate:{each}", each) for each in added)
                signature.outputs = [*(signature.outputs or ()), *named]
    return writer.to_content()


def _intermediates(file: TfliteFile, subgraph: Any) -> list[int]:
    operators, tensors = subgraph.operators or (), subgraph.tensors
    computed = {index for each in operators for index in integers(each.outputs)}
    used = {index for each in operators for index in integers(each.inputs)} - {-1}
    variables = {index for index in used if tensors[index].isVariable}
    others = (computed | variables) - {-1, *integers(subgraph.inputs), *integers(subgraph.outputs)}
    return [index for index in sorted(others) if _is_array(file, tensors[index])]


def _is_array(file: TfliteFile, tensor: Any) -> bool:
    try:
        file.computed(tensor)
    except NotModelled:  # Such as a resource.
        return False
    return True
