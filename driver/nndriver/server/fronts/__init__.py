"""Front processes: they take a service's network connections, and hand the calls to a worker.

One Python process parses only a few thousand calls a second, and a GPU runs many more. A front does
TLS and the token, sends runs through slots, and passes every other call on as bytes.
"""
