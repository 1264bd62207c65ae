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
