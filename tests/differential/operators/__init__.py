"""For each operator that LiteRT runs, a function that draws its operands and options."""

from tests.differential.operators import elementwise, indexing, layers, movement, recurrent, rest

__all__ = ["elementwise", "indexing", "layers", "movement", "recurrent", "rest"]
