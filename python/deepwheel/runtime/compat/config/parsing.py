"""Loads a config from a dict, a file or base64, with DeepSpeed's parser, which is hjson."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from deepspeed.runtime.config_utils import dict_raise_error_on_duplicate_keys
from hjson import HjsonDecodeError, HjsonDecoder, decoder  # type: ignore[import-untyped]

from ..startup.text_files import read_text
from . import ConfigError
from .values import BACKSLASHES, has_control_character, literal

# A word, a number or a tuple that ends where a JSON value would.
_TOKEN = re.compile(r"(\([^()\n]*\)|[\w.+-]+)(?=[ \t]*(?:[,}\]#\r\n]|/[/*]|$))")
# Shows that text without quotes has taken in the syntax after it.
_SWALLOWED = re.compile(r"""[,;}\]]$|["']\s*:|\s(#|//|/\*)""")
_KEY = re.compile(r"""(\w\w+)["']?\s*:""")


def _unquoted(context: Any, text: str, start: int) -> tuple[Any, int]:
    """Reads a value without quotes. hjson would take `False},` for a string, to the line's end."""
    value, end = decoder.scantfnns(context, text, start)
    if not isinstance(value, str):
        return value, end
    if (token := _TOKEN.match(text, start)) and token[1] != "none":
        with suppress(ValueError):
            return literal(token[1]), token.end()
    if _SWALLOWED.search(value):
        problem = f"Cannot read {value!r}: text needs quotes, and values need a comma between them"
        raise HjsonDecodeError(problem, text, start)
    return value, end


def _explain(error: Any, source: str) -> str:
    problem, position = error.msg, error.pos
    if problem.startswith("Invalid control"):
        problem = "A string holds a tab or a line break. Is its closing quote missing?"
        position -= 1  # hjson points at the character after it.
    number = error.doc.count("\n", 0, position) + 1
    if "\\" in error.doc.split("\n")[number - 1] and error.msg.startswith(("Invalid", "Unterm")):
        problem = f"A backslash starts an escape. {BACKSLASHES}"
    elif problem.endswith("(eof)"):
        problem = "The config ends too soon. Is a } missing?"
    elif problem == "Extra data":
        problem = "There is text before or after the config's outer { and }."
    keys = _KEY.findall(error.doc, 0, position)
    after = f", after the key {keys[-1]}" if keys else ""
    return f"{source}, line {number}{after}: {problem}"


def parse(text: str, source: str) -> dict[str, Any]:
    """Parses a config's text. An error names `source`, with the line or the key."""
    parser = HjsonDecoder(object_pairs_hook=dict_raise_error_on_duplicate_keys)
    parser.parse_tfnns = _unquoted
    parser.scan_once, parser.scan_object_once = decoder.make_scanner(parser)
    try:
        config = parser.decode(text)
    except HjsonDecodeError as error:
        raise ConfigError(_explain(error, source)) from None
    except IndexError:  # hjson runs off the end of a comment or a string that is left open.
        last = text.count("\n") + 1
        raise ConfigError(f"{source}, line {last}: A comment or a string is not closed.") from None
    except (OverflowError, ValueError) as error:
        raise ConfigError(f"{source}: {error}") from None
    if not isinstance(config, dict) or not text.strip():
        raise ConfigError(f"{source}, line 1: A config must be keys and values between {{ and }}.")
    return config


def _decoded(text: str) -> str | None:
    if re.fullmatch(r"[\w\s+/-]+=*\s*", text):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(text).decode("utf-8-sig")
    return None


def load(config: object) -> tuple[Mapping[str, Any], str]:
    """Returns a config's keys and values, and what to call the config in an error."""
    if isinstance(config, Mapping):
        return config, "DeepSpeed's config"
    if not isinstance(config, (str, bytes, os.PathLike)):
        raise ConfigError(f"A config must be a dict, a path or base64, not {config!r}.")
    name = os.fsdecode(config)
    # Unlike Path's methods, these take any text, such as base64 that is too long for a name.
    if os.path.exists(path := os.path.expanduser(name)):  # noqa: PTH110, PTH111
        return parse(read_text(path), name), name
    if (text := _decoded(name)) and ":" in text:
        return parse(text, "The base64 config"), "The base64 config"
    advice = f" {BACKSLASHES}" if has_control_character(name) else ""
    raise ConfigError(f"The config {name!r} is neither a file that exists nor base64.{advice}")
