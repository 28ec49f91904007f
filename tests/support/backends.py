"""A backend that tests can shape."""

from nndriver_reference import ReferenceBackend


class Picky(ReferenceBackend):
    """The reference, but it refuses some operators and fails to compile some graphs."""

    def __init__(self, refuses=(), fails=lambda graph: False):
        self.refuses, self.fails = refuses, fails
        self.compiled = []

    def refusal(self, node):
        return f"{node.op} is not to my taste" if node.op in self.refuses else None

    def compile(self, graph):
        if self.fails(graph):
            raise RuntimeError("the compiler crashed")
        self.compiled.append([node.op for node in graph.nodes])
        return super().compile(graph)
