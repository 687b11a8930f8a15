"""CPython of any version, for Linux or Windows, from conda-forge."""

from __future__ import annotations

import asyncio
from pathlib import Path


async def _install(version: str, home: Path, subdir: str) -> None:
    import rattler

    platform = rattler.Subdir(subdir)
    # The newer ones also come without the GIL, as cp314t.
    wanted = [f"python {version}.*", f"python_abi {version}.* *_cp{version.replace('.', '')}"]
    records = await rattler.solve(
        ["conda-forge"],
        wanted,
        platforms=[platform, rattler.Subdir("noarch")],
        virtual_packages=rattler.VirtualPackage.detect() if subdir != "win-64" else None,
    )
    await rattler.install(records, home, platform=platform, show_progress=False)


def install(version: str, home: Path, *, for_windows: bool) -> Path:
    asyncio.run(_install(version, home, "win-64" if for_windows else "linux-64"))
    return home / ("python.exe" if for_windows else "bin/python")
