"""The parent process of a service. It owns the listening sockets, and restarts its children.

Workers are child processes that do all that can crash or hang: backends, models and calls.
Fronts, where there are any, take the network's connections for them.
"""
