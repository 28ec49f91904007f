"""The parent process of a service. It owns the listening sockets, and restarts its workers.

Workers are child processes that do all that can crash or hang: backends, models and calls.
"""
