"""Reads an app's requirements files, and takes DeepSpeed out of them.

pip's own parser reads them, so includes, comments, variables and encodings are as in pip.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from . import pip_config
from .download import without_passwords
from .errors import ReleaseError
from .matrix import without_labels

_ARCHIVE = re.compile(r"(?i)deepspeed-(\d[\d.]*\d)\b.*?\.(?:whl|tar\.gz|zip)(?:\[(.*)\])?")
_SOURCE_TREE = re.compile(r"(?i)(/deepspeed(\.git)?(@.*|/|/archive/.*)?|.*egg=deepspeed\b(?!-).*)$")


@dataclass
class Requirements:
    """What is wanted of DeepSpeed, and all the other lines."""

    releases: SpecifierSet = field(default_factory=SpecifierSet)
    extras: set[str] = field(default_factory=set)
    others: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # such as --extra-index-url
    has_hashes: bool = False
    replaced: list[str] = field(default_factory=list)  # lines that name another build
    skipped: list[str] = field(default_factory=list)  # lines whose marker is for another system


def _parsed_lines(file: str) -> Iterator[tuple[str, Any]]:
    """Yields each logical line of a file and of those it includes, with pip's reading of it."""
    from pip._internal.exceptions import PipError
    from pip._internal.network.session import PipSession
    from pip._internal.req import req_file

    config, parse, texts = pip_config.read(), req_file.get_line_parser(None), []
    session: Any = PipSession(trusted_hosts=config.trusted_hosts)
    session.verify, session.cert = config.cert or True, config.client_cert
    session.proxies = dict.fromkeys(("http", "https"), config.proxy) if config.proxy else {}
    session.timeout = config.timeout

    def remembering(text: str) -> Any:
        texts.append(text)
        return parse(text)

    try:
        for line in req_file.RequirementsFileParser(session, remembering).parse(file, False):
            yield texts[-1], line
    except RecursionError:
        raise ReleaseError(f"The includes of {file} form a loop. Take one of them out.") from None
    except UnicodeError as error:
        raise ReleaseError(f"Cannot read {file}: {error}. Save it as UTF-8.") from error
    except (PipError, OSError) as error:
        raise ReleaseError(without_passwords(f"Cannot read {file}: {error}")) from error


def _linked(address: str) -> Requirement | None:
    """Returns a pin of the release, if this is the address or path of a build of DeepSpeed."""
    parts = urlsplit(address.replace("\\", "/"))
    if match := _ARCHIVE.fullmatch(unquote(parts.path.rpartition("/")[2])):
        return Requirement(f"deepspeed[{match[2] or ''}]=={match[1]}")
    return None


def _deepspeed_in(text: str) -> tuple[Requirement, str | None] | None:
    """Returns the requirement and its address, if the text is about DeepSpeed."""
    try:
        named: Requirement | None = Requirement(text)
    except InvalidRequirement:
        named = None
    if named and canonicalize_name(named.name) == "deepspeed":
        return named, named.url
    if named and named.url:
        return None
    address, *marker = re.split(r";\s" if "://" in text else ";", text, maxsplit=1)
    address = address.strip()
    if not (_linked(address) or ("://" in address and _SOURCE_TREE.search(address))):
        return None
    bare = Requirement("deepspeed")
    bare.marker = Marker(marker[0].strip()) if marker else None
    return bare, address


def _take(found: Requirements, text: str, markers: Mapping[str, str]) -> bool:
    """Notes a requirement if it is about DeepSpeed, and says whether it is."""
    if not (ours := _deepspeed_in(text)):
        return False
    (wanted, address), shown = ours, without_passwords(text)
    if wanted.marker and not wanted.marker.evaluate({**markers, "extra": ""}):
        found.skipped.append(shown)
        return True
    pin = _linked(address) if address else wanted
    if pin is None:
        raise ReleaseError(
            f"`{shown}` would compile DeepSpeed from source, and names no release. Replace it "
            "with a pin, such as deepspeed==0.17.5."
        )
    found.releases &= (public := without_labels(pin.specifier))
    found.extras |= wanted.extras | pin.extras
    if address or public != pin.specifier:
        found.replaced.append(shown)
    return True


def _option(text: str, line: Any) -> str:
    """Returns an option line that means the same in a file elsewhere."""
    for folder in line.opts.find_links[:1]:
        if "://" not in folder and (beside := Path(line.filename).parent / folder).exists():
            words = shlex.split(text)
            uri = beside.absolute().as_uri()
            return " ".join(
                each.removesuffix(folder) + uri * each.endswith(folder) for each in words
            )
    return text


def read(files: Iterable[str], markers: Mapping[str, str]) -> Requirements:
    """`markers` describes the Python that the requirements are for."""
    found = Requirements()
    for text, line in (each for file in files for each in _parsed_lines(file)):
        found.has_hashes |= bool(line.opts.hashes or line.opts.require_hashes)
        requirement = getattr(line, "requirement", None)
        try:
            is_deepspeed = bool(requirement) and _take(found, str(requirement).strip(), markers)
        except (InvalidMarker, InvalidRequirement) as error:
            raise ReleaseError(f"Repair line {line.lineno} of {line.filename}: {error}") from error
        if requirement and not is_deepspeed:
            (found.constraints if line.constraint else found.others).append(text)
        elif not requirement:
            kept = found.others if line.opts.require_hashes else found.options
            kept.append(_option(text, line))
    return found
