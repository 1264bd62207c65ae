"""The signals that ask a job to stop: Ctrl-C, and what schedulers send before they kill."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1


def interrupt_on_signals() -> None:
    """Have each raise `KeyboardInterrupt(number)`, as Ctrl-C does, so that drafts are removed."""

    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    for number in SIGNALS[1:]:
        signal.signal(number, interrupt)


@contextmanager
def held_signals() -> Iterator[list[int]]:
    """Collect them in a list, and deliver the first on leaving. A second Ctrl-C does not wait."""
    received: list[int] = []

    def hold(number: int, frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    try:
        with handled(hold):
            yield received
    finally:
        if received:
            signal.raise_signal(received[0])


@contextmanager
def handled(handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    """Those that are ignored stay so. Outside the main thread, nothing changes."""
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in SIGNALS if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
