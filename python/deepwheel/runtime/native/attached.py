"""Attaches metadata to a tensor object. Copies, views and saved files do not inherit it."""

from __future__ import annotations

import weakref
from typing import Generic, TypeVar

from torch import Tensor

Note = TypeVar("Note")


class Attached(Generic[Note]):
    """A weak map from a tensor object to a note. take() removes the note, so one caller gets it.

    A note lives as long as its tensor, so it must not refer to that tensor.
    """

    def __init__(self) -> None:
        self._notes: dict[int, tuple[object, Note]] = {}

    def put(self, tensor: Tensor, note: Note) -> None:
        key = id(tensor)
        self._notes[key] = weakref.ref(tensor, lambda _: self._notes.pop(key, None)), note

    def take(self, tensor: Tensor) -> Note | None:
        entry = self._notes.pop(id(tensor), None)
        return None if entry is None else entry[1]
