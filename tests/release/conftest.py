import functools
import os
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from deepwheel import cli


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out put é"


@pytest.fixture
def refused(output, capsys):
    """Runs `deepwheel`, which must give one message and leave nothing. Returns that."""

    def attempt(*arguments):
        capsys.readouterr()
        assert cli.main(list(map(str, arguments))) == 1
        printed = capsys.readouterr()
        assert printed.out == ""
        assert printed.err.count("deepwheel: ") == 1
        assert not output.exists() or not list(output.iterdir())
        return printed.err

    return attempt


@pytest.fixture
def fails(output, refused):
    return functools.partial(refused, "build", "-o", output)


@pytest.fixture
def serve():
    """Serves a folder. Returns its address, and the list of paths that are then asked for."""
    servers = []

    def start(folder):
        asked = []

        class Handler(SimpleHTTPRequestHandler):
            def log_message(self, *_):
                asked.append(self.path)

        server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}/", asked

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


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
