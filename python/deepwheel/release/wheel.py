"""Writes a wheel, atomically and reproducibly: the same contents give the same bytes."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .archives import Files
from .output import write_whole


@dataclass(frozen=True)
class Wheel:
    stem: str  # NAME-VERSION
    tag: str
    files: Files  # all but RECORD

    @property
    def filename(self) -> str:
        return f"{self.stem}-{self.tag}.whl"


def record_row(name: str, sha256: bytes, size: int) -> tuple[str, str, str]:
    return name, f"sha256={base64.urlsafe_b64encode(sha256).rstrip(b'=').decode()}", str(size)


def record(rows: Iterable[tuple[str, str, str]], own_name: str) -> bytes:
    """Returns the contents of a RECORD file, which ends with a row for itself."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows((*rows, (own_name, "", "")))
    return text.getvalue().encode()


def archive(wheel: Wheel) -> bytes:
    """Returns the wheel as the bytes of a zip file, with RECORD added."""
    info = f"{wheel.stem}.dist-info/"
    files = dict(sorted(wheel.files.items(), key=lambda item: (item[0].startswith(info), item[0])))
    rows = [
        record_row(name, hashlib.sha256(data).digest(), len(data)) for name, data in files.items()
    ]
    files[f"{info}RECORD"] = record(rows, f"{info}RECORD")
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
    return write_whole(folder / wheel.filename, archive(wheel))
