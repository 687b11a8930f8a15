"""Creates Python environments for the tests to install into."""

import shutil
import sys
import sysconfig
from pathlib import Path

from deepwheel.release.metadata import wheel_metadata
from deepwheel.release.wheel import Wheel, write

UV = Path(sys.executable).with_name("uv")


def lend_torch(environment):
    """Links to our own packages, which saves installing gigabytes again."""
    [site] = environment.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        name, is_metadata, _ = package.name.partition("-")
        is_there = list(site.glob(f"{name}-*" if is_metadata else name))
        if "deep" in name or is_there:
            continue
        if package.suffix == ".dist-info":
            shutil.copytree(package, site / package.name)  # uv would pass over a link.
        else:
            (site / package.name).symlink_to(package)
    return site


def another_deepspeed(folder, version):
    stem = f"deepspeed-{version}"
    metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {version}\n"
    files = {
        "deepspeed/stale.py": b"",
        f"{stem}.dist-info/METADATA": metadata.encode(),
        f"{stem}.dist-info/WHEEL": wheel_metadata("py3-none-any", "0").encode(),
    }
    return write(Wheel(stem, "py3-none-any", files), folder)
