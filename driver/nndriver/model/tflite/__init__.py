"""Import of .tflite files."""

from nndriver.model.tflite.importer import import_subgraphs
from nndriver.model.tflite.reader import has_identifier

__all__ = ["has_identifier", "import_subgraphs"]
