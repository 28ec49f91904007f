"""The models and inputs of `nndriver demo`."""
