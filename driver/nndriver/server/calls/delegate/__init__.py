"""The calls of `delegate.proto`, which turn a graph in LiteRT's memory into .tflite files."""
