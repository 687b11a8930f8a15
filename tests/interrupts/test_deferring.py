"""The block that delays signals' handlers."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from _deepwheel.native import interrupts
from _deepwheel.native.interrupts import deferred

from ..support.machine import linux_only
from ..support.processes import in_fresh_process
from .signals import handled

pytestmark = pytest.mark.by_system
NAMES = ("SIGINT", "SIGTERM", "SIGBREAK", "SIGUSR1", "SIGHUP", "SIGALRM")
NUMBERS = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]


def events_of(block):
    """Runs `block(events)` with Ctrl-C as usual, and with a handler that notes SIGTERM."""
    events = []
    with handled(), handled(signal.SIGTERM, lambda *_: events.append("SIGTERM")):
        try:
            block(events)
        except KeyboardInterrupt as error:
            events.append(f"Ctrl-C after {error.__context__!r}" if error.__context__ else "Ctrl-C")
    return events


@pytest.mark.parametrize("number", NUMBERS)
def test_a_handler_runs_once_after_the_outermost_block(number):
    events = []

    def handler(given, frame):
        with deferred():  # as one that saves a checkpoint does
            events.append(given)

    with handled(number, handler):
        with deferred():
            with deferred():
                signal.raise_signal(number)
                signal.raise_signal(number)
            events.append("done")
        assert signal.getsignal(number) is handler
    assert events == ["done", number]


def test_no_signal_is_lost_to_an_error():
    def block(events):
        with deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGTERM)
            raise ValueError

    assert events_of(block) == ["SIGTERM", "Ctrl-C after ValueError()"]


def test_a_later_ctrl_c_ends_a_block_that_hangs(monkeypatch):
    monkeypatch.setattr(interrupts, "SECONDS_BEFORE_A_REPEAT", 0.02)

    def block(events):
        with deferred():
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.raise_signal(number)
            time.sleep(0.05)
            signal.raise_signal(signal.SIGTERM)
            events.append("waiting")
            signal.raise_signal(signal.SIGINT)
            events.append("done")

    assert events_of(block) == ["waiting", "SIGTERM", "Ctrl-C"]


def test_handlers_that_the_block_sets_or_keeps():
    def block(events):
        with deferred():
            kept = signal.signal(signal.SIGINT, signal.SIG_IGN)
        events.append(signal.signal(signal.SIGINT, kept))
        signal.raise_signal(signal.SIGINT)

    assert events_of(block) == [signal.SIG_IGN, "Ctrl-C"]


def test_another_threads_block_delays_nothing():
    inside, leave = threading.Event(), threading.Event()

    def work():
        with deferred():
            inside.set()
            leave.wait(60)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        inside.wait(60)
        events = events_of(lambda events: signal.raise_signal(signal.SIGINT))
        leave.set()
        future.result()
    assert events == ["Ctrl-C"]


def fork_inside():
    with handled(), deferred():
        if not (child := os.fork()):
            os._exit(signal.getsignal(signal.SIGINT) is not signal.default_int_handler)
    assert os.waitpid(child, 0)[1] == 0


@linux_only
def test_a_forked_child_has_its_handlers_back():
    in_fresh_process(fork_inside)
