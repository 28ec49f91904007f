"""The gRPC server of one worker."""
