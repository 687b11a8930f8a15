import os

import pytest

from deepwheel import cli


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out put é"


@pytest.fixture
def fails(output, capsys):
    """Runs `deepwheel build`, which must give one message and leave nothing. Returns that."""

    def attempt(*arguments):
        assert cli.main(["build", "-o", str(output), *map(str, arguments)]) == 1
        printed = capsys.readouterr()
        assert printed.out == ""
        assert printed.err.count("deepwheel: ") == 1
        assert not output.exists() or not list(output.iterdir())
        return printed.err

    return attempt


@pytest.fixture
def pip_settings(monkeypatch, tmp_path):
    """Cuts pip off from this machine's settings, so that only what a test sets up is reached."""
    for name in list(os.environ):
        if name.startswith("PIP_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)

    def configure(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"PIP_{name.upper()}", str(value))

    return configure
