"""Turns the signals that stop a command into an exception, or holds them back for a while."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Ctrl-C, kill, a closed terminal, Ctrl-\ and, on Windows, Ctrl-Break.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK")
SIGNALS = [each for each in signal.Signals if each.name in _NAMES]


class Stopped(KeyboardInterrupt):
    """A signal asked the command to stop."""

    def __init__(self, number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.status = 128 + number


@contextmanager
def _handled_by(handler: Callable[[int], None], *, is_final: bool = False) -> Iterator[None]:
    earlier = {
        each: signal.signal(each, lambda number, _: handler(number))
        for each in SIGNALS
        if signal.getsignal(each) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield
    except Stopped:
        if is_final:  # The process is ending, and a repeat would only add a traceback.
            earlier = dict.fromkeys(earlier, signal.SIG_IGN)
        raise
    finally:
        for each, previous in earlier.items():
            signal.signal(each, previous)


@contextmanager
def at_once() -> Iterator[None]:
    """Raises Stopped as soon as a signal comes, so that clean-up code runs."""

    def stop(number: int) -> None:
        if not isinstance(sys.exc_info()[1], Stopped):  # A repeat would cut the clean-up short.
            raise Stopped(number)

    with _handled_by(stop, is_final=True):
        yield


@contextmanager
def only_after(action: str) -> Iterator[None]:
    """Lets the block finish, and then raises Stopped if a signal came.

    Unlike `interrupts.deferred`, it also holds back a repeated Ctrl-C.
    """
    received: list[int] = []
    with _handled_by(received.append):
        yield
    if received:
        raise Stopped(received[0], f"Stopped after {action}.")
