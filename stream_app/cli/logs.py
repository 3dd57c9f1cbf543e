"""The log, on standard error."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from stream_app.errors import ArmstreamError

log = logging.getLogger(__name__)

# Their routine messages say nothing that a user acts on, and at debug level some hold credentials.
LIBRARY_LEVELS = {
    "faust": logging.ERROR,
    "mode": logging.ERROR,
    "aiokafka": logging.CRITICAL,
    "kafka": logging.CRITICAL,
}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure(level: str, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("stream_app").setLevel(level.upper())
    quiet_libraries()


@contextmanager
def configured(level: str, as_json: bool) -> Iterator[None]:
    """A JSON log also takes the error that ends the block, so that every line can be parsed."""
    configure(level, as_json)
    try:
        yield
    except Exception as error:
        if not as_json:
            raise
        is_for_users = isinstance(error, ArmstreamError)
        log.error("%s", error, exc_info=not is_for_users)
        sys.exit(2 if is_for_users else 1)


def _is_not_about_abandoned_work(record: logging.LogRecord) -> bool:
    """When cancelled, aiokafka leaves a connection that it was making, or a commit, to the collector."""
    text = str(record.msg)
    return not (text.startswith("Unclosed AIOKafkaConnection") or "._do_commit_offsets() done" in text)


def quiet_libraries() -> None:
    logging.getLogger("asyncio").addFilter(_is_not_about_abandoned_work)
    for name, library_level in LIBRARY_LEVELS.items():
        logging.getLogger(name).setLevel(library_level)
