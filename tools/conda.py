"""Installs programs from conda-forge, such as any CPython for Linux or Windows."""

from __future__ import annotations

import asyncio
from pathlib import Path


async def _install(wanted: list[str], home: Path, subdir: str) -> None:
    import rattler

    platform = rattler.Subdir(subdir)
    # The one virtual package that any of these needs is this machine's glibc.
    system = [each.into_generic() for each in rattler.VirtualPackage.detect()]
    glibc = [each for each in system if each.name.normalized == "__glibc"]
    records = await rattler.solve(
        ["conda-forge"],
        wanted,
        platforms=[platform, rattler.Subdir("noarch")],
        virtual_packages=glibc if subdir.startswith("linux") else None,
    )
    await rattler.install(records, home, platform=platform, show_progress=False)


def install_programs(wanted: list[str], home: Path) -> Path:
    asyncio.run(_install(wanted, home, "linux-64"))
    return home / "bin"


def install_python(version: str, home: Path, subdir: str = "linux-64") -> Path:
    # The newer ones also come without the GIL, as cp314t.
    wanted = [f"python {version}.*", f"python_abi {version}.* *_cp{version.replace('.', '')}"]
    asyncio.run(_install(wanted, home, subdir))
    return home / ("python.exe" if subdir == "win-64" else "bin/python")
