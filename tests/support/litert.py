"""LiteRT's own reference kernels, as an independent judge."""

from ai_edge_litert.interpreter import Interpreter, OpResolverType


def litert_stream(content, kernels=OpResolverType.BUILTIN_REF):
    """A function from inputs to outputs that keeps the model's variables."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    allocated = False

    def run(inputs):
        nonlocal allocated
        details = interpreter.get_input_details()
        for detail, array in zip(details, inputs, strict=True):
            if tuple(detail["shape"]) != array.shape:
                interpreter.resize_tensor_input(detail["index"], array.shape)
                allocated = False
        if not allocated:
            interpreter.allocate_tensors()
            allocated = True
        for detail, array in zip(details, inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]

    return run


def run_litert(content, inputs, kernels=OpResolverType.BUILTIN_REF):
    return litert_stream(content, kernels)(inputs)
