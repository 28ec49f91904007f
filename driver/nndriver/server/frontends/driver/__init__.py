"""The gRPC service of `driver.proto`."""
