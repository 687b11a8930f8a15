"""The hook for PyInstaller, which finds it through an entry point of the DeepSpeed wheel."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
