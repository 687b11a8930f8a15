"""Notes about tensors that a copy, a view or a saved file of the tensor does not inherit."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from torch import Tensor

Note = TypeVar("Note")


class Attached(Generic[Note]):
    """A note lives as long as its tensor, to which it must not refer. Only one taker gets it."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[object, Note]] = {}

    def put(self, tensor: Tensor, note: Note) -> None:
        key = id(tensor)
        self._notes[key] = weakref.ref(tensor, lambda _: self._notes.pop(key, None)), note

    def take(self, tensor: Tensor) -> Note | None:
        entry = self._notes.pop(id(tensor), None)
        return None if entry is None else entry[1]
