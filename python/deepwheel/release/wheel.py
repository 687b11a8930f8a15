"""Writes a wheel: the same bytes for the same contents, and whole or not at all."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import stat
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .archives import Files
from .errors import ReleaseError


@dataclass(frozen=True)
class Wheel:
    stem: str  # NAME-VERSION
    tag: str
    files: Files  # all but RECORD

    @property
    def filename(self) -> str:
        return f"{self.stem}-{self.tag}.whl"


def _record(files: Files, own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow((name, f"sha256={digest}", len(data)))
    rows.writerow((own_name, "", ""))
    return text.getvalue().encode()


def archive(wheel: Wheel) -> bytes:
    info = f"{wheel.stem}.dist-info/"
    files = dict(sorted(wheel.files.items(), key=lambda item: (item[0].startswith(info), item[0])))
    files[f"{info}RECORD"] = _record(files, f"{info}RECORD")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as output:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # dated 1980-01-01
            entry.create_system = 3  # Unix, whichever system writes it
            is_script = name.startswith(f"{wheel.stem}.data/scripts/")
            entry.external_attr = (stat.S_IFREG | (0o755 if is_script else 0o644)) << 16
            output.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def write(wheel: Wheel, folder: Path) -> Path:
    data, path = archive(wheel), folder / wheel.filename
    partial = folder / f".{wheel.stem}.{os.getpid()}.part"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return partial.replace(path)
    except OSError as error:
        raise ReleaseError(
            f"Cannot write {path}: {error.strerror}. "
            "Make room on that disk, or give `deepwheel build` another folder with -o."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()
