"""Where a service listens, and who may call it: sockets, TLS and tokens."""
