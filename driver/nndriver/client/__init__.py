"""The Python client of a service: one call path, over gRPC or shared memory."""
