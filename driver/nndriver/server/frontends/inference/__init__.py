"""The Open Inference Protocol, on the service's named models."""
