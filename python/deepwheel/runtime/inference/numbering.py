"""Numbers the kinds of layers, so that layers of one kind can share work."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def numbered(keys: Iterable[Key]) -> tuple[list[Key], list[int]]:
    """Returns the distinct keys in order, and each key's place among those."""
    places: dict[Key, int] = {}
    numbers = [places.setdefault(key, len(places)) for key in keys]
    return [*places], numbers
