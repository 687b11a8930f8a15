"""Delays Ctrl-C and other handled signals until a block of work is complete. Needs no torch.

Python runs a signal's handler in the main thread, between any two bytecodes. A handler that raises,
or that saves a checkpoint, would see the work half done. A signal mask cannot prevent that: Windows
has none, and elsewhere the signal would reach one of torch's threads instead.
"""

from __future__ import annotations

# The functions of `signal` convert to and from enums, which takes longer than a small step.
import _signal  # type: ignore[import-not-found]
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Optional

_Handler = Callable[[int, Optional[FrameType]], object]


def _numbers(names: str) -> tuple[int, ...]:
    return tuple(int(getattr(signal, name)) for name in names.split() if hasattr(signal, name))


_KEYBOARD = _numbers("SIGINT SIGBREAK")
_SIGNALS = _KEYBOARD + _numbers("SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGALRM SIGXCPU")
# An earlier repeat is a double press, or a launcher passing on the same Ctrl-C.
SECONDS_BEFORE_A_REPEAT = 1.0

_outermost: deferred | None = None
forced_exits = 0  # how many blocks a repeated Ctrl-C has ended early


class deferred:
    """A context manager that runs the handlers of signals only after its block has ended.

    Blocks nest, and the outermost one runs the handlers. Ctrl-C gets through at once if it is
    repeated after a second or more, so that a block that hangs can be left. A signal that has no
    Python handler acts as usual. Other threads run no handlers, so there the block changes nothing.
    """

    __slots__ = ("_arrived", "_handlers")

    def __enter__(self) -> None:
        global _outermost
        if _outermost is not None or threading.get_ident() != threading.main_thread().ident:
            return
        self._handlers: dict[int, _Handler] = {}
        self._arrived: dict[int, tuple[float, FrameType | None]] = {}
        try:
            _outermost = self
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers[number] = handler
                    _signal.signal(number, self)
        except ValueError:  # An embedded Python, whose signals belong to another thread.
            self._end()
        except BaseException:  # From a handler that was not replaced yet.
            self._end()
            raise

    def __exit__(self, *error: object) -> None:
        if _outermost is self:
            self._end()

    def __call__(self, number: int, frame: FrameType | None) -> None:
        """Stands in for each handler."""
        global forced_exits
        if _outermost is not self:  # The block is ending, or its code has put this handler back.
            self._restore()
            self._handlers[number](number, frame)
            return
        first, _ = self._arrived.setdefault(number, (time.monotonic(), frame))
        if number in _KEYBOARD and time.monotonic() - first >= SECONDS_BEFORE_A_REPEAT:
            forced_exits += 1
            self._end()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) is self:  # Else the block has set its own.
                _signal.signal(number, handler)

    def _end(self) -> None:
        global _outermost
        try:
            _outermost = None
            self._restore()
        finally:
            if self._arrived:
                self._deliver()

    def _deliver(self) -> None:
        """Runs the handlers in the order of arrival, even if one of them raises."""
        number = next(iter(self._arrived))
        _, frame = self._arrived.pop(number)
        try:
            self._handlers[number](number, frame)
        finally:
            if self._arrived:
                self._deliver()


def _end_in_child() -> None:
    """A child that is forked inside a block never reaches the block's end."""
    if _outermost is not None:
        _outermost._arrived.clear()
        _outermost._end()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_in_child)
