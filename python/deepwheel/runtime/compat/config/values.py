"""Converts one value of a config to the type that DeepSpeed needs for it."""

from __future__ import annotations

import enum
import math
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

BACKSLASHES = "In a path, write each backslash twice, or use forward slashes."

_LITERALS = {"true": True, "false": False, "none": None, "null": None}
_TRUTHS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
# A count with a default this large is a budget, such as a bucket size, and may be rounded down.
_SMALLEST_BUDGET = 1000


class Kind(enum.Enum):
    """What a setting takes. The values finish the sentence "It must be ..."."""

    TRUTH = "true or false"
    WHOLE = "a whole number"
    NUMBER = "a number"
    NUMBERS = "a list of numbers"
    TEXT = "text"
    PATH = "a path"
    UNKNOWN = "a value"  # DeepSpeed does not say, so the text itself decides.


@dataclass(frozen=True)
class Setting:
    kind: Kind
    default: object = None
    choices: tuple[str, ...] = ()  # names that may be typed in any letter case


def has_control_character(text: str) -> bool:
    return any(character < " " for character in text)


def literal(text: str) -> Any:
    """Returns the truth value, None, number or flat list that text spells, or raises ValueError."""
    text = text.strip()
    if text.lower() in _LITERALS:
        return _LITERALS[text.lower()]
    if re.fullmatch(r"\(.*\)|\[.*\]", text):
        return [literal(item) for item in text[1:-1].rstrip(", ").split(",")]
    with suppress(ValueError):
        return int(text)
    return float(text)


def _truth(value: object) -> object:
    if not isinstance(value, (str, int, float)):
        return value
    word = value.strip().lower() if isinstance(value, str) else f"{value:g}"
    if word not in _TRUTHS:
        raise ValueError(value)
    return _TRUTHS[word]


def _number(value: object, setting: Setting) -> object:
    if isinstance(value, str):
        value = literal(value)
    if isinstance(value, (list, tuple)):  # such as betas, or one rate for each parameter group
        usual = setting.default
        each = Setting(Kind.NUMBER, usual[0] if isinstance(usual, (list, tuple)) else usual)
        items = [_number(item, each) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if type(value) is int and isinstance(setting.default, float) and setting.kind is Kind.NUMBER:
        return float(value)  # hjson reads 0.0 as 0, which torch refuses as a beta.
    if not isinstance(value, float) or math.isinf(value):  # accelerate prints every inf steps.
        return value
    if math.isnan(value):
        raise ValueError(value)
    if setting.kind is Kind.WHOLE:
        is_budget = isinstance(setting.default, int) and setting.default >= _SMALLEST_BUDGET
        if not (value.is_integer() or is_budget):
            raise ValueError(value)
        return int(value)
    return int(value) if value.is_integer() and not isinstance(setting.default, float) else value


def _text(value: object, setting: Setting) -> object:
    if value is None and "none" in setting.choices:
        return "none"
    if not isinstance(value, str):
        return value
    same = (each for each in setting.choices if each.lower() == value.strip().lower())
    return value if value in setting.choices else next(same, value)


def _path(value: object) -> object:
    if not isinstance(value, (str, os.PathLike)):
        return value
    return os.path.expanduser(os.path.expandvars(value))  # noqa: PTH111


def convert(value: object, setting: Setting) -> object:
    """Returns the value that was meant, or raises ValueError with the rest of a sentence.

    Objects that cannot have been typed, such as tensors, are left for DeepSpeed to judge.
    """
    kind = setting.kind
    if kind is Kind.TEXT:
        return _text(value, setting)
    if kind is Kind.PATH:
        if isinstance(path := _path(value), str) and has_control_character(path):
            raise ValueError(f"where a backslash has become a control character. {BACKSLASHES}")
        return path
    try:
        if kind is Kind.TRUTH:
            is_none = isinstance(value, str) and value.lower() in ("none", "null")
            return None if is_none else _truth(value)
        if kind is Kind.NUMBERS and isinstance(value, str) and "," in value:
            return _number(f"[{value.strip('[]() ')}]", setting)
        return _number(value, setting)
    except ValueError:
        if kind is Kind.UNKNOWN:
            return value
        raise ValueError(f"but must be {kind.value}.") from None
