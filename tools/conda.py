"""Installs programs from conda-forge, such as any CPython for Linux or Windows."""

from __future__ import annotations

import asyncio
from pathlib import Path


async def _install(wanted: list[str], home: Path, subdir: str) -> None:
    import rattler

    platform = rattler.Subdir(subdir)
    records = await rattler.solve(
        ["conda-forge"],
        wanted,
        platforms=[platform, rattler.Subdir("noarch")],
        virtual_packages=rattler.VirtualPackage.detect() if subdir != "win-64" else None,
    )
    await rattler.install(records, home, platform=platform, show_progress=False)


def install_programs(wanted: list[str], home: Path) -> Path:
    asyncio.run(_install(wanted, home, "linux-64"))
    return home / "bin"


def install_python(version: str, home: Path, *, for_windows: bool) -> Path:
    # The newer ones also come without the GIL, as cp314t.
    wanted = [f"python {version}.*", f"python_abi {version}.* *_cp{version.replace('.', '')}"]
    asyncio.run(_install(wanted, home, "win-64" if for_windows else "linux-64"))
    return home / ("python.exe" if for_windows else "bin/python")
