"""Reads pip's configuration: its indexes, certificates, proxy and timeout."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from dataclasses import dataclass

from .errors import ReleaseError

# In the order of precedence that `pip install` uses, lowest first.
_SECTIONS = ("global", "install", ":env:")
_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}


@dataclass(frozen=True)
class PipConfig:
    index_urls: list[str]
    find_links: list[str]
    trusted_hosts: list[str]
    cert: str | None
    client_cert: str | None
    proxy: str | None
    timeout: float


def _listing() -> str:
    result = subprocess.run(
        [sys.executable, "-m", "pip", "config", "list"],
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={**os.environ, "PYTHONIOENCODING": "utf-8", "PIP_QUIET": "0", "PIP_VERBOSE": "0"},
    )
    if result.returncode:
        raise ReleaseError(
            f"pip cannot read its configuration: {(result.stderr or result.stdout).strip()}\n"
            "Repair it, or pass --sdist FILE."
        )
    return result.stdout


def read() -> PipConfig:
    lines = [line.partition("=") for line in _listing().splitlines()]
    settings: dict[str, str] = {}
    for section in _SECTIONS:
        for key, _, value in lines:
            if key.startswith(f"{section}.") and (text := ast.literal_eval(value).strip()):
                name = key[len(section) + 1 :]
                settings[_ALIASES.get(name, name)] = text

    indexes = [settings.get("index-url", "https://pypi.org/simple/")]
    indexes += settings.get("extra-index-url", "").split()
    no_index = settings.get("no-index", "").lower() in ("1", "true", "t", "yes", "y", "on")
    try:
        timeout = float(settings.get("timeout", 15))
    except ValueError:
        raise ReleaseError("pip's timeout setting is not a number. Repair it.") from None
    return PipConfig(
        index_urls=[] if no_index else indexes,
        find_links=settings.get("find-links", "").split(),
        trusted_hosts=settings.get("trusted-host", "").split(),
        cert=settings.get("cert"),
        client_cert=settings.get("client-cert"),
        proxy=settings.get("proxy"),
        timeout=timeout,
    )
