"""The gRPC services that stock clients expect: health and reflection."""
