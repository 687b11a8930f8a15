"""The `deepwheel` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from .release import paths
from .release.errors import ReleaseError
from .release.matrix import RELEASES, TRIED
from .runtime import __version__
from .runtime.doctor import command as doctor
from .runtime.doctor import console


def _build(arguments: argparse.Namespace) -> int:
    from .release.build import build

    options = {"runtime": arguments.runtime, "sdist": arguments.sdist}
    console.show(build(arguments.release, folder=arguments.output, **options))
    return 0


def _install(arguments: argparse.Namespace) -> int:
    from .release.install import install

    options = {"files": arguments.requirement, "python": arguments.python}
    name = install(arguments.release, sdist=arguments.sdist, **options)
    console.show(f"Installed {name}. ds_doctor checks it.")
    return 0


def _index(arguments: argparse.Namespace) -> int:
    from .release.index import write_index

    addresses = {"base_url": arguments.base_url, "page_url": arguments.page_url}
    console.show(write_index(arguments.folder, **addresses))
    return 0


def _link(arguments: argparse.Namespace) -> int:
    from .release.link import link

    path, plan = link(arguments.wheel, cuda=arguments.cuda, folder=arguments.output)
    changes = [
        *(f"Requires {each}" for each in plan.requirements),
        *(f"{name} looks in {':'.join(folders)}" for name, folders in plan.search_paths.items()),
    ]
    console.tell("\n".join([*(changes or ["Nothing needed changing."]), *plan.notes]))
    console.show(path)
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
        help=f'any release from {TRIED[-1].version} on, or a range such as ">=0.18,<0.19". '
        f"The default is {RELEASES[0].version}.",
    )
    source.add_argument(
        "--sdist",
        type=paths.typed,
        metavar="FILE",
        help="DeepSpeed's .tar.gz, instead of a download",
    )

    output = argparse.ArgumentParser(add_help=False)
    output.add_argument(
        "-o", "--output", type=paths.typed, default="dist", metavar="DIR", help="default: dist"
    )

    build = commands.add_parser("build", parents=[source, output], help="write a DeepSpeed wheel")
    build.add_argument(
        "--runtime", type=paths.typed, metavar="WHEEL", help="another platform's deepwheel wheel"
    )
    build.set_defaults(run=_build)

    install = commands.add_parser(
        "install", parents=[source], help="build a DeepSpeed wheel and install it"
    )
    install.add_argument(
        "-r",
        "--requirement",
        action="append",
        default=[],
        type=lambda text: text if "://" in text else str(paths.typed(text)),
        metavar="FILE",
        help="an app's requirements, to install with the DeepSpeed that fits them",
    )
    install.add_argument(
        "--python", type=paths.typed, metavar="PATH", help="another Python, or its folder"
    )
    install.set_defaults(run=_install)

    index = commands.add_parser("index", help="write a package index and an install page")
    index.add_argument("folder", type=paths.typed, metavar="DIR", help="where the wheels are")
    index.add_argument("--base-url", metavar="URL", help="where DIR's files will be hosted")
    index.add_argument("--page-url", metavar="URL", help="where index.html and simple/ will be")
    index.set_defaults(run=_index)

    link = commands.add_parser(
        "link", parents=[output], help="make any wheel use NVIDIA's pip libraries"
    )
    link.add_argument("wheel", type=paths.typed, metavar="WHEEL")
    link.add_argument("--cuda", required=True, metavar="MAJOR", help="what it was built with")
    link.set_defaults(run=_link)

    doctor.configure(commands.add_parser("doctor", help=doctor.SUMMARY))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        arguments = _parser().parse_args(argv)
        return int(arguments.run(arguments))

    return console.run("deepwheel", command, ReleaseError)
