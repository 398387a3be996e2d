"""Logging to standard error: JSON Lines, or plain text on a terminal."""

import logging
import sys
from time import monotonic

import orjson
import structlog


class _RateLimitFilter(logging.Filter):
    """Limits each library call site to one record per second.

    During a broker outage, the Kafka client logs the same error thousands of times per second.
    """

    def __init__(self) -> None:
        super().__init__()
        self._logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("tidings"):
            return True
        call_site, now = (record.pathname, record.lineno), monotonic()
        if now - self._logged_at.get(call_site, -1) < 1:
            return False
        self._logged_at[call_site] = now
        return True


def configure_logging(level: str, **context: str) -> None:
    shared_processors: list[structlog.typing.Processor] = [
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        lambda _logger, _method, event_dict: {**context, **event_dict},
        structlog.processors.format_exc_info,  # omits local variables, which may contain secrets
    ]
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer(
            lambda event_dict, **_: orjson.dumps(event_dict, default=str).decode()
        )
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler()
    handler.addFilter(_RateLimitFilter())
    handler.setFormatter(
        formatter(
            foreign_pre_chain=shared_processors, processors=[formatter.remove_processors_meta, renderer]
        )
    )
    # Libraries log only at WARNING and above, because their debug messages contain URLs and Kafka records.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tidings").setLevel(level.upper())
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *shared_processors, formatter.wrap_for_formatter],
        logger_factory=lambda *_: logging.getLogger("tidings"),
    )
