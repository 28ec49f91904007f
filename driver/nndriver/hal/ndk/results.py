"""The released path of `nndriver.ndk_rules.results`."""

from nndriver.ndk_rules.results import NeuralNetworksError, ResultCode

__all__ = ["NeuralNetworksError", "ResultCode"]
