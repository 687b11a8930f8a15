"""Fetches an sdist from pip's index. `pip download` would run its setup.py."""

from __future__ import annotations

import logging
import logging.handlers
import re
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from packaging.specifiers import SpecifierSet
from unearth import Link, PackageFinder
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from . import archives, pip_config
from .errors import ReleaseError
from .matrix import Release, nearest

Result = TypeVar("Result")
Use = Callable[[PyPIClient, Link], Result]

_REMEDY = "Check the network and `pip config list`, or get the file by hand and pass --sdist FILE."


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "****@", text)


def _client(config: pip_config.PipConfig) -> PyPIClient:
    context = ssl.create_default_context()
    if config.cert and Path(config.cert).is_dir():
        context.load_verify_locations(capath=config.cert)
    elif config.cert:
        context.load_verify_locations(cafile=config.cert)
    if config.client_cert:
        context.load_cert_chain(config.client_cert)
    client = PyPIClient(
        trusted_hosts=config.trusted_hosts,
        verify=context if config.cert or config.client_cert else True,
        proxy=config.proxy,
        timeout=config.timeout,
        follow_redirects=True,
    )
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=config.index_urls)
    return client


@contextmanager
def _finder_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collects unearth's warnings about skipped indexes, for use in our own error message."""
    logger, handler = logging.getLogger("unearth"), logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _fetch(client: PyPIClient, link: Link) -> bytes:
    if link.is_file:
        return archives.read_file(link.file_path)
    # Otherwise some servers make the client decompress a .tar.gz during the download.
    with client.get_stream(link.normalized, headers={"Accept-Encoding": "identity"}) as response:
        if response.status_code != 200:
            raise OSError(f"the server answered {response.status_code} {response.reason_phrase}")
        return archives.join_within_limit(response.iter_raw(), link.filename)


def _sha256(client: PyPIClient, link: Link) -> str:
    digest = link.hash if link.hash_name == "sha256" else (link.hashes or {}).get("sha256")
    if not digest:
        raise LookupError("it gives no SHA-256, which an untried release needs")
    return digest.lower()


def _try_source(
    config: pip_config.PipConfig, source: str, release: Release, use: Use[Result]
) -> Result:
    is_index = source in config.index_urls
    with _client(config) as client, _finder_warnings() as warnings:
        finder = PackageFinder(
            client,  # type: ignore[arg-type]
            index_urls=[source] if is_index else [],
            find_links=[] if is_index else [source],
            ignore_compatibility=True,
        )
        for package in finder.find_all_packages("deepspeed", allow_yanked=True):
            if package.link.filename == release.sdist_name:
                return use(client, package.link)
        raise LookupError("; ".join(each.getMessage() for each in warnings) or "it is not listed")


def _from_first_source(release: Release, use: Use[Result]) -> Result:
    config = pip_config.read()
    failures = []
    for source in (*config.find_links, *config.index_urls):
        try:
            return _try_source(config, source, release, use)
        except ReleaseError:
            raise
        except Exception as error:  # Which HTTP library raises depends on unearth's version.
            failures.append(f"  {source}: {str(error) or type(error).__name__}")
    causes = "\n".join(failures) or "  pip is configured with no-index, and no find-links"
    other = nearest(SpecifierSet(f"=={release.version}")).version
    remedy = _REMEDY if release.is_tried else f"Check the number. The nearest release is {other}."
    raise ReleaseError(without_passwords(f"Cannot get {release.sdist_name}.\n{causes}\n{remedy}"))


def download(release: Release) -> bytes:
    return _from_first_source(release, _fetch)


def published_sha256(release: Release) -> str:
    """Returns the SHA-256 that pip's index gives for the release's sdist."""
    return _from_first_source(release, _sha256)
