from tests.support.jobs import command

__all__ = ["command"]
