"""Sends a signal at a chosen moment of a call, so that every moment can be tried in turn."""

import signal
import sys
from contextlib import contextmanager

import torch


@contextmanager
def handled(number=signal.SIGINT, handler=signal.default_int_handler):
    """Sets a handler for the block. A shell's background job would otherwise ignore SIGINT."""
    inherited = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, inherited)


def run_with_signal(call, moment, number=signal.SIGINT):
    """Sends the signal at that call or return inside `call`. Returns how many there were."""
    count = 0

    def watch(frame, event, argument):
        nonlocal count
        count += 1
        if count == moment:
            signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count


def is_interrupted(call, moment):
    """Sends Ctrl-C. Returns False if the call ended before that moment."""
    # An exception from the profiler can skip an __exit__ in torch, which this guard makes good.
    with handled(), torch._C._EnableTorchFunction():
        try:
            count = run_with_signal(call, moment)
        except KeyboardInterrupt:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            return True
    assert count < moment, "Ctrl-C was swallowed"
    return False
