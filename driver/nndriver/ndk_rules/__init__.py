"""Which calls of NeuralNetworks.h are refused, and with which code.

`nndriver.hal.ndk` applies these rules in process, and the service does for libneuralnetworks.so.
"""
