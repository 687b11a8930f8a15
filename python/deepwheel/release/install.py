"""`deepwheel install`: builds a DeepSpeed wheel, and installs it with an app's other requirements.

Neither installer undoes its work when it is interrupted. So everything is downloaded first, which
can be stopped at any moment, and the environment is then changed in a step that cannot.
"""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.version import Version

from ..runtime.doctor import stopping
from ..runtime.doctor.console import tell
from . import detached, interpreter, matrix, requirements
from .build import build
from .errors import ReleaseError
from .installers import Command, InstallerError, Pip, Uv, installer_for
from .metadata import wheel_metadata
from .wheel import Wheel, write

_BY_HAND = "To install it by hand, make the file with `deepwheel build`."


def _choice_of(installer: Pip | Uv) -> str | None:
    """Lets the installer choose among empty wheels, where another package needs some release."""
    releases, folder = matrix.fitting(installer.wanted.releases), installer.folder / "choices"
    if len(releases) < 2 or not installer.wanted.others:
        return None
    for version in (f"{each.version}+{10**9}" for each in releases):  # later than any real label
        stem, tag = f"deepspeed-{version}", "py3-none-any"
        texts = {
            "METADATA": f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {version}\n",
            "WHEEL": wheel_metadata(tag, "0"),
        }
        files = {f"{stem}.dist-info/{name}": text.encode() for name, text in texts.items()}
        write(Wheel(stem, tag, files), folder)
    with suppress(InstallerError):
        options = (*installer.upgrade, "--only-binary", "deepspeed", "--find-links", str(folder))
        tried = installer.wanted.releases & f">={releases[-1].version},<={releases[0].version}"
        plan = installer.plan(f"deepspeed{tried}", *options)
        return next((Version(p.version).public for p in plan if p.name == "deepspeed"), None)
    return None


def _prepare(installer: Pip | Uv, sdist: Path | None) -> tuple[Path, list[Command]]:
    wheel = build(str(installer.wanted.releases) or None, folder=installer.folder, sdist=sdist)
    try:
        try:
            return wheel, installer.prepare(wheel)
        except InstallerError:
            if sdist or not (other := _choice_of(installer)) or f"-{other}+" in wheel.name:
                raise
            tell(f"The other requirements need DeepSpeed {other}.")
            wheel = build(other, folder=installer.folder)
            return wheel, installer.prepare(wheel)
    except InstallerError as error:
        tell(str(error).rstrip())
        raise ReleaseError(
            f"Cannot get {wheel.name}'s or the other requirements, for the reason above. "
            f"Nothing was installed. {_BY_HAND}"
        ) from None


def install(
    version: str | None = None,
    *,
    sdist: Path | None = None,
    files: Sequence[str] = (),
    python: Path | None = None,
) -> str:
    """Installs into a Python, by default the running one, and returns the wheel's name.

    It replaces any DeepSpeed, even one of the same version, but never a suitable torch.
    """
    target = interpreter.find(python)
    wanted = requirements.read(files, target.markers)
    wanted.releases &= matrix.as_range(version)
    for line in () if wanted.releases else wanted.skipped:
        tell(f"`{line}` is for another system. To get that release here, give it as VERSION.")
    with tempfile.TemporaryDirectory(prefix="deepwheel-") as folder:
        wheel, commands = _prepare(installer_for(target, wanted, Path(folder)), sdist)
        for line in wanted.replaced:
            tell(f"`{line}` is replaced by our wheel, {wheel.name}.")
        with stopping.only_after(f"installing {wheel.name}"):
            tell(f"Installing {wheel.name}. Ctrl-C waits until this is done.")
            for command in commands:
                if detached.run(command, logs=wheel.parent):
                    raise ReleaseError(
                        f"Installing {wheel.name} failed, for the reason above. {_BY_HAND}"
                    )
    return wheel.name
