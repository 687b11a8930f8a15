"""Writes a checkpoint on a thread while training goes on, for the `decoupled` writer."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401, see the last line
import io
import logging
import pickle
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from . import ranks
from .transaction import Transaction

_THREAD = "deepwheel checkpoint writer"
_STORAGES = (torch.UntypedStorage, torch.TypedStorage)


def address_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def snapshot(state: Any, changing: Iterable[torch.Tensor]) -> Any:
    """Copies a state as torch.save sees it. Only the `changing` tensors get memory of their own.

    The others keep their values until the next step, which waits for the save.
    """
    addresses = set(map(address_of, changing))
    storages: list[Any] = []
    copies: dict[int, torch.UntypedStorage] = {}

    def number(value: Any) -> int | None:
        if not isinstance(value, _STORAGES):
            return None
        memory = value if isinstance(value, torch.UntypedStorage) else value._untyped_storage
        if (address := memory.data_ptr()) in addresses and memory.nbytes():
            if address not in copies:
                copies[address] = memory.clone()  # type: ignore[no-untyped-call]
            memory = copies[address]
        dtype = getattr(value, "dtype", torch.uint8)
        storages.append(torch.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True))  # type: ignore[no-untyped-call]
        return len(storages) - 1

    class Pickler(pickle.Pickler):
        persistent_id = staticmethod(number)

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(storages.__getitem__)

    Pickler(stream := io.BytesIO()).dump(state)
    return Unpickler(io.BytesIO(stream.getvalue())).load()


def join_all() -> None:
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


class BackgroundSave:
    """Runs a transaction's writes, and publishes it. Python waits for the thread at exit."""

    def __init__(self, transaction: Transaction, writes: list[Callable[[], None]]) -> None:
        self._failure: BaseException | None = None
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()  # The thread's copies run on another stream than the step.
        self._thread = threading.Thread(target=self._run, args=(transaction, writes), name=_THREAD)
        self._thread.start()

    def _run(self, transaction: Transaction, writes: list[Callable[[], None]]) -> None:
        try:
            while writes:
                transaction.attempt(writes.pop(0))
            transaction.report()
            transaction.publish()
            transaction.name_as_latest()
        except BaseException as error:
            self._failure = error
            logging.getLogger("DeepSpeed").error("The checkpoint was not saved. %s", error)
        finally:
            transaction.close()

    def join(self) -> None:
        self._thread.join()

    def check(self) -> None:
        """Waits for this rank's part, and raises if it failed."""
        self.join()
        if self._failure:
            raise self._failure

    def finish(self) -> None:
        """Waits for every rank's part, and raises on all if any failed."""
        ranks.together(self.check)


# The fast writer uses a thread pool, and at exit Python closes those before it waits for threads.
# What registers after concurrent.futures runs before it.
threading._register_atexit(join_all)  # type: ignore[attr-defined]
