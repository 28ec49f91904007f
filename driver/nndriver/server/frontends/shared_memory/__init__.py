"""The socket and the slots of `local.proto`, for clients on this host."""
