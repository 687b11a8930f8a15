"""Tells a misspelt key from one that belongs to the application."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .schema import Section


def is_comment(key: str) -> bool:
    """Whether this is how JSON's users write a comment, or turn a key off."""
    return key.startswith(("_", "#", "//")) or key.lower() in ("comment", "comments")


def _letters(key: str) -> str:
    return re.sub("[^a-z0-9]", "", key.lower())


def _is_within(edits: int, one: str, other: str) -> bool:
    """Whether this many edits are enough. An edit adds, drops or changes a letter, or swaps two."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if not edits or abs(len(one) - len(other)) > edits:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[:2][::-1]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(edits - 1, *pair) for pair in rests)


def _is_typo(edits: int, key: str, real: str) -> bool:
    key, real = _letters(key), _letters(real)
    if len(real) < 4 * edits:  # Short words are all near each other.
        return False
    digits, real_digits = (sorted(filter(str.isdigit, each)) for each in (key, real))
    if digits and real_digits and digits != real_digits and len(real) < 10:  # fp8 is not fp16.
        return False
    return _is_within(edits, key, real)


def _abbreviates(key: str, real: str) -> bool:
    """Whether each word begins a word of the real key, as in grad_clip."""
    words, real_words = key.lower().split("_"), real.split("_")
    return len(words) == len(real_words) > 1 and all(
        whole == word or (len(word) > 2 and whole.startswith(word))
        for word, whole in zip(words, real_words)
    )


def _could_hold(real: object, value: object) -> bool:
    """Whether the value looks like the real key's. A "checkpoints" folder is not "checkpoint"."""
    if not isinstance(real, Section):
        return not isinstance(value, Mapping)
    if not isinstance(value, Mapping):
        return False
    return not value or not real.keys or any(key in real.keys for key in value)


def meant_key(key: str, values: Mapping[str, object], section: Section) -> str | None:
    """Returns the key of the section that an unknown key of `values` is a near miss of, if any."""
    fitting = [real for real, about in section.keys.items() if _could_hold(about, values[key])]
    guesses = (
        *(real for real in section.keys if _letters(real) == _letters(key)),
        *(real for edits in (1, 2) for real in fitting if _is_typo(edits, key, real)),
        *(real for real in fitting if real not in values and _abbreviates(key, real)),
    )
    return guesses[0] if guesses else None
