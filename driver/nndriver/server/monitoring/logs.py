"""The service's log on standard error, as text or as a JSON object on each line."""

import logging
from enum import StrEnum
from logging.handlers import MemoryHandler

from structlog import processors, stdlib
from structlog.typing import EventDict, Processor, WrappedLogger

from nndriver.errors import printable

_MOST_HELD = 1000


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class DeferredHandler(MemoryHandler):
    """Keeps records back, because scripts read the address from the first line."""

    def release_records(self) -> None:
        self.capacity = 0
        self.flush()


def configure(
    form: LogFormat, verbose: bool, *, hold: bool = False, **fields: object
) -> DeferredHandler:
    """`fields` go into every record."""
    common: list[Processor] = [
        processors.TimeStamper("iso", utc=True),
        stdlib.add_log_level,
        stdlib.add_logger_name,
        stdlib.ExtraAdder(),
        lambda logger, method, event: fields | dict(event),
        processors.format_exc_info,
    ]
    render = processors.JSONRenderer() if form is LogFormat.JSON else _as_text
    stream = logging.StreamHandler()
    stream.setFormatter(stdlib.ProcessorFormatter(render, foreign_pre_chain=common))
    held = DeferredHandler(_MOST_HELD * hold, logging.CRITICAL, stream)
    logging.basicConfig(handlers=[held], force=True)
    for package in ("nndriver", "nndriver_opencl"):
        logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)
    return held


def write_now(log: logging.Logger, message: str, **fields: object) -> None:
    """Ahead of the records that are held."""
    record = log.makeRecord(log.name, logging.INFO, "", 0, message, (), None, extra=fields)
    for handler in logging.getLogger().handlers:
        if isinstance(handler, DeferredHandler) and handler.target:
            handler.target.handle(record)


def _as_text(logger: WrappedLogger, method: str, event: EventDict) -> str:
    time, level, name, message = map(event.pop, ("timestamp", "level", "logger", "event"))
    trace = event.pop("exception", "").splitlines()
    details = "".join(f" {key}={value!r}" for key, value in event.items())
    line = f"{time} {level.upper()} {name}: {message}{details}"
    return "\n    ".join(map(printable, (line, *trace)))
