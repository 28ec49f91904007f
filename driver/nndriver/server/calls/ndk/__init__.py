"""The service's side of libneuralnetworks.so. See `ndk.proto`."""
