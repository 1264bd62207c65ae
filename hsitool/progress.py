"""How the library tells of its work: messages go to a logger, and progress to whatever display is installed."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

Advance = Callable[[float], None]

log = logging.getLogger("hsitool")


@contextmanager
def _unseen(description: str, total: float) -> Iterator[Advance]:
    yield lambda amount: None


track: Callable[[str, float], AbstractContextManager[Advance]] = _unseen


@contextmanager
def without_repeats() -> Iterator[None]:
    """For work on thousands of pictures: each kind of message is said of the first one only."""
    said: dict[tuple[str, int], logging.LogRecord] = {}

    def is_news(record: logging.LogRecord) -> bool:
        is_progress = record.funcName == "advance"
        return is_progress or said.setdefault((record.pathname, record.lineno), record) is record

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
