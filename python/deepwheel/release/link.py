"""`deepwheel link`: makes a wheel find NVIDIA's libraries in their pip packages."""

from __future__ import annotations

import hashlib
import io
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from . import archives, binaries, link_plan
from .any_wheel import AnyWheel, open_wheel
from .binaries import Binary
from .errors import ReleaseError, trying_to
from .link_plan import Plan
from .output import whole_file
from .wheel import record, record_row

_NAMED_AS_CODE = re.compile(r"\.(pyd|dll|exe|so(\.[\d.]+)?)$", re.IGNORECASE)


@contextmanager
def _on_disk(wheel: AnyWheel, member: str) -> Iterator[Path]:
    """Extracts one member to a temporary file. Its untrusted name is never used as a path."""
    with tempfile.TemporaryDirectory(prefix="deepwheel-") as folder:
        path = Path(folder, "binary")
        try:
            with wheel.archive.open(member) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        except OSError as error:
            raise ReleaseError(
                f"Cannot unpack {member} into {folder}: {error.strerror}. "
                "Make room there, or set TMPDIR to another folder."
            ) from error
        yield path


def _binaries(wheel: AnyWheel) -> Iterator[tuple[str, Binary]]:
    for member in wheel.archive.namelist():
        with wheel.archive.open(member) as file:
            if not binaries.may_be_binary(file.read(binaries.MAGIC_BYTES)):
                continue
        with _on_disk(wheel, member) as path:
            binary = binaries.read(path)
        if binary is not None:
            yield member, binary
        elif _NAMED_AS_CODE.search(member):
            raise archives.damaged(str(wheel.path), f"{member!r} is not a whole library")


def _with_requirements(metadata: bytes, requirements: list[str]) -> bytes:
    """Adds Requires-Dist lines to METADATA.

    They follow the Version line, where they cannot land in the description or a folded field.
    """
    end = next(re.finditer(rb"(?im)^version:[^\r\n]*", metadata)).end()
    newline = "\r\n" if metadata.startswith(b"\r\n", end) else "\n"
    added = "".join(f"{newline}Requires-Dist: {each}" for each in requirements).encode()
    return metadata[:end] + added + metadata[end:]


@contextmanager
def _new_contents(wheel: AnyWheel, member: str, plan: Plan) -> Iterator[IO[bytes]]:
    if member == f"{wheel.dist_info}/METADATA":
        yield io.BytesIO(_with_requirements(wheel.metadata, plan.requirements))
    elif member in plan.search_paths:
        with _on_disk(wheel, member) as path:
            binaries.set_search_path(path, plan.search_paths[member], member)
            with path.open("rb") as file:
                yield file
    else:
        with wheel.archive.open(member) as stream:
            yield stream


def _like(old: zipfile.ZipInfo) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(old.filename, old.date_time)
    entry.create_system, entry.external_attr = old.create_system, old.external_attr
    entry.compress_type = zipfile.ZIP_DEFLATED
    entry.file_size = old.file_size  # It decides whether the entry needs ZIP64.
    return entry


def _rewrite(wheel: AnyWheel, plan: Plan, destination: BinaryIO) -> None:
    record_name, rows = f"{wheel.dist_info}/RECORD", []
    outdated = {record_name, f"{record_name}.jws", f"{record_name}.p7s"}
    with zipfile.ZipFile(destination, "w") as output:
        for old in wheel.archive.infolist():
            if old.is_dir() or old.filename in outdated:
                continue
            entry, digest = _like(old), hashlib.sha256()
            with (
                _new_contents(wheel, old.filename, plan) as source,
                output.open(entry, "w") as copy,
            ):
                while piece := source.read(archives.MIB):
                    digest.update(piece)
                    copy.write(piece)
            rows.append(record_row(old.filename, digest.digest(), entry.file_size))
        output.writestr(_like(wheel.archive.getinfo(record_name)), record(rows, record_name))


def link(path: Path, *, cuda: int | str, folder: Path) -> tuple[Path, Plan]:
    """Writes a linked copy of the wheel into `folder`. Returns its path, and what was changed."""
    major, result = link_plan.cuda_major(cuda), folder / path.name
    with open_wheel(path) as wheel:
        with trying_to("write", result):
            is_the_same = result.exists() and result.samefile(path)
        if is_the_same:
            raise ReleaseError(f"The copy would replace {path}. Give another folder with -o.")
        wheel.check_record()
        requires = wheel.fields.get_all("Requires-Dist", [])
        plan = link_plan.plan(dict(_binaries(wheel)), wheel.archive.namelist(), requires, major)
        with whole_file(result) as destination:
            if plan.requirements or plan.search_paths:
                _rewrite(wheel, plan, destination)
            else:
                with path.open("rb") as source:
                    shutil.copyfileobj(source, destination)
    return result, plan
