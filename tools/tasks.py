"""The tasks of dev.py. Standard library only: each sets up the environment that it needs."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Callable

from .environment import SHARED_RESULTS, Environment, development, run
from .paths import BUILD, ROOT
from .stages import stage


def _with_our_wheels() -> Environment:
    environment = development()
    with stage("Build for this platform"):
        environment.tool("wheels", "--install")
    return environment


def demo(arguments: list[str]) -> None:
    """build and install the wheel as a user would, then train a small GPT-2"""
    environment = Environment(BUILD / "demo")
    environment.create()
    print("1/3 Building deepwheel. The first time takes minutes.", flush=True)
    environment.install("--quiet", ROOT, "transformers")
    print("2/3 Installing DeepSpeed and torch into build/demo", flush=True)
    environment.module("deepwheel", "install")
    print("3/3 Training", flush=True)
    run(environment.python, "examples/train_gpt2.py", *arguments)


def test(arguments: list[str]) -> None:
    """run the tests; --all adds every slow group, and other arguments go to pytest"""
    _with_our_wheels().tool("suite", *arguments)


def matrix(arguments: list[str]) -> None:
    """check each Python and torch, or with --all each release, for docs/compatibility.md"""
    development().tool("matrix", *arguments)


def lint(arguments: list[str]) -> None:
    """run the linters; --fix reformats, and --all gives clang-tidy unchanged files too"""
    development().tool("lint", *arguments)


def bench(arguments: list[str]) -> None:
    """time the ops beside their peers; further arguments name benchmarks"""
    environment = _with_our_wheels()
    environment.install("--quiet", "ctranslate2==4.9.4", "gguf==0.19.0", "matplotlib")
    environment.module("bench", *arguments)


def wheels(arguments: list[str]) -> None:
    """write the deepwheel and DeepSpeed wheels of every platform into dist/"""
    development().tool("wheels", *arguments)


def release(arguments: list[str]) -> None:
    """write every wheel, the sdist, checksums, the index and the install page into dist/"""
    development().tool("release", *arguments)


def gpu_check(arguments: list[str]) -> None:
    """write dist/gpu-check.zip, which tests and times the wheel on a machine with a GPU"""
    development().tool("gpu_bundle", *arguments)


TASKS: dict[str, Callable[[list[str]], None]] = {
    task.__name__.replace("_", "-"): task
    for task in (demo, test, matrix, lint, bench, wheels, release, gpu_check)
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="dev.py",
        epilog="\n".join(f"{name:11}{task.__doc__}" for name, task in TASKS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as os.environ[SHARED_RESULTS]:
            TASKS[options.task](options.arguments)
    except KeyboardInterrupt:
        return 130
    return 0
