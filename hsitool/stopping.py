"""The signals that ask a job to stop: Ctrl-C, and what schedulers send before they kill."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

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

    is_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in SIGNALS if is_main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, hold) for number in heeded}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
