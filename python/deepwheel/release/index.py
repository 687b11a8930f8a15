"""`deepwheel index`: a static package index (PEP 503 and 658), and the install page."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email.parser import HeaderParser
from html import escape
from pathlib import Path
from urllib.parse import quote, urlsplit

from packaging.utils import parse_sdist_filename
from packaging.version import Version

from . import archives, page, paths
from .any_wheel import open_wheel
from .errors import ReleaseError, trying_to
from .output import write_together
from .page import GENERATOR


@dataclass(frozen=True)
class Entry:
    """A wheel or sdist that the index lists."""

    path: Path
    project: str
    version: Version
    requires_python: str
    platforms: frozenset[str] = frozenset()
    metadata: bytes | None = None  # a wheel's METADATA; None for an sdist


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(archives.MIB):
            digest.update(piece)
    return digest.hexdigest()


def _wheel_entry(path: Path) -> Entry:
    with open_wheel(path) as wheel:
        wheel.check_contents()
        python = wheel.fields.get("Requires-Python", "")
        return Entry(path, wheel.project, wheel.version, python, wheel.platforms, wheel.metadata)


def _sdist_entry(path: Path) -> Entry:
    paths.require_file(path)
    files = archives.read_tar(archives.read_file(path), str(path))
    try:
        project, version = parse_sdist_filename(path.name)
        text = files[f"{path.name.removesuffix('.tar.gz')}/PKG-INFO"].decode()
    except (KeyError, ValueError):
        raise ReleaseError(f"{path} is not a Python sdist. Move it out of this folder.") from None
    return Entry(path, project, version, HeaderParser().parsestr(text).get("Requires-Python", ""))


def _visible(folder: Path) -> list[Path]:
    return [path for path in paths.children(folder) if not path.name.startswith(".")]


def _candidates(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        yield path
        if paths.is_folder(path):
            yield from _visible(path)


def _entries(folder: Path) -> Iterator[Entry]:
    seen: dict[str, Path] = {}
    for path in _candidates(folder):
        if not path.name.lower().endswith((".whl", ".tar.gz")):
            continue
        if (first := seen.setdefault(path.name, path)) != path:
            raise ReleaseError(f"{first} and {path} have the same name. Keep one of them.")
        yield _wheel_entry(path) if path.suffix.lower() == ".whl" else _sdist_entry(path)


def _folder_url(typed: str, option: str) -> str:
    """Validates a folder's URL and percent-encodes it, since it goes into shell commands."""
    with suppress(ValueError):
        parts = urlsplit(typed.strip())
        is_address = parts.scheme == "file" or (
            parts.scheme in ("http", "https") and parts.hostname
        )
        if is_address and not (parts.query or parts.fragment or "@" in parts.netloc):
            return quote(parts.geturl().rstrip("/"), safe=":/%+[]") + "/"
    raise ReleaseError(
        f"{option} must be a folder's whole address, beginning with https://, http:// or file://, "
        "and with no password, ? or #."
    )


def _html(title: str, links: list[str]) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        f'<meta name="pypi:repository-version" content="1.0">\n{GENERATOR}\n'
        f"<title>{escape(title)}</title>\n</head>\n<body>\n"
        + "".join(f"{link}<br>\n" for link in links)
        + "</body>\n</html>\n"
    )


def _link(entry: Entry, folder: Path, base_url: str) -> str:
    place = quote(os.fsencode(entry.path.relative_to(folder).as_posix()))
    attributes = {"href": f"{base_url}{place}#sha256={sha256_of(entry.path)}"}
    if entry.requires_python:
        attributes["data-requires-python"] = entry.requires_python.strip()
    if entry.metadata is not None:  # PEP 714 renamed the attribute. Old installers use the old one.
        digest = f"sha256={hashlib.sha256(entry.metadata).hexdigest()}"
        attributes.update({"data-dist-info-metadata": digest, "data-core-metadata": digest})
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items())
    return f"<a {written}>{escape(entry.path.name)}</a>"


def _pages(entries: list[Entry], folder: Path, base_url: str, page_url: str) -> dict[Path, str]:
    links: dict[str, list[str]] = {}
    for entry in sorted(entries, key=lambda each: (each.project, each.version)):
        links.setdefault(entry.project, []).append(_link(entry, folder, base_url))
    pages = {folder / "simple" / name / "index.html": _html(name, links[name]) for name in links}
    projects = [f'<a href="{quote(name)}/">{escape(name)}</a>' for name in links]
    pages[folder / "simple/index.html"] = _html("Packages", projects)
    ours = [
        (each.version, platform)
        for each in entries
        for platform in each.platforms
        if each.project == "deepspeed" and (each.version.local or "").startswith("dw.")
    ]
    if offers := page.offers(ours):
        pages[folder / "index.html"] = page.render(offers, page_url)
    return pages


def _exists(path: Path) -> bool:
    with trying_to("read", path):
        return path.exists()


def _is_ours(path: Path) -> bool:
    return path.is_file() and GENERATOR.encode() in archives.read_file(path)


def _earlier_pages(folder: Path) -> list[Path]:
    """Returns the install page and the projects' pages that an earlier run wrote."""
    projects = _visible(folder / "simple") if (folder / "simple").is_dir() else []
    found = (each / "index.html" for each in (*projects, folder))
    return [path for path in found if _exists(path) and _is_ours(path)]


def write_index(folder: Path, *, base_url: str | None = None, page_url: str | None = None) -> Path:
    """Indexes the wheels and sdists in `folder` and its subfolders. Returns the index's path."""
    files_at = _folder_url(base_url, "--base-url") if base_url else "../../"
    page_at = _folder_url(page_url.removesuffix("index.html"), "--page-url") if page_url else ""
    if not (entries := list(_entries(folder))):
        raise ReleaseError(f"{folder} holds no wheel. Check the path, or run `deepwheel build`.")
    pages = _pages(entries, folder, files_at, page_at)
    for path in pages:
        if _exists(path) and not _is_ours(path):
            raise ReleaseError(f"{path} is not a page that deepwheel wrote. Move it away.")
    outdated = [path for path in _earlier_pages(folder) if path not in pages]

    metadata = {
        entry.path.with_name(f"{entry.path.name}.metadata"): entry.metadata
        for entry in entries
        if entry.metadata is not None
    }
    texts = {path: text.encode(errors="replace") for path, text in pages.items()}
    write_together({**metadata, **texts})
    for path in outdated:
        with trying_to("remove the outdated page", path):
            path.unlink()
        with suppress(OSError):
            path.parent.rmdir()
    return folder / "simple"
