"""The `deepwheel` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from .release.errors import ReleaseError
from .release.matrix import VERSIONS
from .runtime import __version__
from .runtime.doctor import command as doctor


def _path(text: str) -> Path:
    return Path(text).expanduser()  # Windows shells leave ~ to the program.


def _build(arguments: argparse.Namespace) -> int:
    from .release.build import build

    options = {"runtime": arguments.runtime, "sdist": arguments.sdist}
    print(build(arguments.release, folder=arguments.output, **options))
    return 0


def _install(arguments: argparse.Namespace) -> int:
    from .release.install import install

    print(f"Installed {install(arguments.release, sdist=arguments.sdist)}. ds_doctor checks it.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="deepwheel", description="DeepSpeed with no compiler.")
    parser.add_argument("--version", action="version", version=f"deepwheel {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    source = argparse.ArgumentParser(add_help=False)
    source.add_argument(
        "release",
        nargs="?",
        metavar="VERSION",
        help=f"{VERSIONS}, or an untried one. The default is the first.",
    )
    source.add_argument(
        "--sdist", type=_path, metavar="FILE", help="DeepSpeed's .tar.gz, instead of a download"
    )

    build = commands.add_parser("build", parents=[source], help="write a DeepSpeed wheel")
    build.add_argument(
        "--runtime", type=_path, metavar="WHEEL", help="another platform's deepwheel wheel"
    )
    build.add_argument(
        "-o", "--output", type=_path, default="dist", metavar="DIR", help="default: dist"
    )
    build.set_defaults(run=_build)

    install = commands.add_parser(
        "install", parents=[source], help="build a DeepSpeed wheel and install it here"
    )
    install.set_defaults(run=_install)

    doctor.configure(commands.add_parser("doctor", help=doctor.SUMMARY))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    doctor.escape_unprintable_output()
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ReleaseError as error:
        print(f"deepwheel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
