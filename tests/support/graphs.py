"""Models of any size, as operation lists and as .tflite files."""

import nndriver
from tests.support.models import F32, Builder
from tests.support.nets import BOOL, FLOAT, built


def listed_chain(length):
    """It has one more operand than operations."""
    b = Builder()
    x = b.input([4])
    for _ in range(length):
        x = b.op("NEG", x)
    return b.model(x)


def tflite_chain(length):
    def build(n):
        x = n.input((4,))
        for _ in range(length):
            x = n.op("NEG", x)
        return x

    return from_net(build)


def from_net(build):
    return nndriver.Model.from_tflite(built(build)[0])


def listed_nest(depth):
    """Each level is an IF whose two branches are the next level, so the calls double."""

    def level(callee):
        b = Builder()
        flag, x = b.input([1], "TENSOR_BOOL8"), b.input([4])
        if callee < depth:
            inner = b.constant(callee, "SUBGRAPH")
            b.operands[inner]["lifetime"] = "SUBGRAPH"
            result = b.op("IF", flag, inner, inner, flag, x, to=(F32,))
        else:
            result = b.op("NEG", x)
        b.operands[result]["dimensions"] = [4]
        return b.document(result)["main"]

    main, *referenced = map(level, range(depth + 1))
    return nndriver.Model.from_dict({"main": main, "referenced": referenced})


def tflite_nest(depth):
    return from_net(lambda n: nest(n, depth))


def nest(n, depth):
    flag, x = n.input((1,), BOOL), n.input((4,))
    if not depth:
        return n.op("NEG", x)
    inner = n.subgraph(lambda net: nest(net, depth - 1))
    options = {"thenSubgraphIndex": inner, "elseSubgraphIndex": inner}
    return n.op("IF", flag, flag, x, to=FLOAT, table="If", **options)
