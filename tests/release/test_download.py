"""Tests the sdist's download, from an index that each test serves itself."""

import base64
import hashlib
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from deepwheel import cli
from deepwheel.release import archives
from deepwheel.release.download import download
from deepwheel.release.matrix import find_release
from tools import wheels

from .test_bad_files import tar_of

RELEASE = find_release(None)


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        body, length = server.sdist, server.length
        if self.path == "/simple/deepspeed/":
            link = f'<a href="/files/{server.listed}{server.fragment}">{server.listed}</a>'
            body, length = link.encode(), None
        allowed = self.headers.get("Authorization") == server.authorization
        self.send_response(200 if allowed else 401)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(request):
    sdist = wheels.sdist().read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.sdist, server.length, server.authorization = sdist, None, None
        server.listed, server.fragment = RELEASE.sdist_name, ""
        server.url = f"http://127.0.0.1:{server.server_port}/simple"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        request.getfixturevalue("pip_settings")(index_url=server.url)
        yield server
        server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as ours:  # Bound, so that nothing else can be there, but not listening.
        ours.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{ours.getsockname()[1]}/simple"


def test_the_index_in_the_environment(index):
    assert download(RELEASE) == index.sdist


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_index_in_a_config_file(index, dead_url, pip_settings, tmp_path, newline):
    config = tmp_path / "pip é.ini"
    lines = ["[global]", f"index-url = {dead_url}", "[install]", f"index_url: {index.url}/"]
    config.write_bytes(newline.join(lines).encode())
    pip_settings(config_file=config, index_url="")
    assert download(RELEASE) == index.sdist


def test_an_extra_index_after_a_dead_one(index, dead_url, pip_settings):
    pip_settings(index_url=dead_url, extra_index_url=f"{dead_url} {index.url}")
    assert download(RELEASE) == index.sdist


def test_a_folder_of_files_and_no_index(index, pip_settings):
    pip_settings(no_index="Yes", find_links=wheels.sdist().parent.as_uri())
    expected, index.sdist = index.sdist, b"not this"
    assert download(RELEASE) == expected


def test_a_password_is_sent_but_never_shown(index, pip_settings, fails):
    index.authorization = "Basic " + base64.b64encode(b"me:right").decode()
    pip_settings(index_url=index.url.replace("//", "//me:right@"))
    assert download(RELEASE) == index.sdist
    pip_settings(index_url=index.url.replace("//", "//me:mistyped@"))
    message = fails()
    assert "401" in message
    assert "mistyped" not in message


def test_no_network(dead_url, pip_settings, fails):
    pip_settings(index_url=dead_url)
    message = fails()
    assert dead_url in message
    assert "--sdist" in message


def test_no_index_at_all(pip_settings, fails):
    pip_settings(no_index=1)
    assert "no-index" in fails()


def test_an_index_without_the_release(index, fails):
    index.listed = "deepspeed-0.1.tar.gz"
    assert "not listed" in fails()


def test_a_connection_that_breaks_off(index, fails):
    index.length, index.sdist = len(index.sdist), index.sdist[:100_000]
    assert f"Cannot get {RELEASE.sdist_name}" in fails()


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: b"x" + data[1:]])
def test_other_bytes_than_were_pinned(index, fails, spoil):
    index.sdist = spoil(index.sdist)
    assert "wrong checksum" in fails()


def test_a_download_past_the_limit(index, fails, monkeypatch):
    monkeypatch.setattr(archives, "MAX_ARCHIVE_BYTES", archives.MIB)
    assert "past the limit of 1 MiB" in fails()


def publish_newer(index, spoil=lambda data: data):
    """The newest release, under a later number."""
    files = archives.inside(archives.read_tar(index.sdist, "it"), f"deepspeed-{RELEASE.version}")
    index.sdist = tar_of({f"deepspeed-0.99.1/{name}": spoil(data) for name, data in files.items()})
    index.listed = "deepspeed-0.99.1.tar.gz"
    index.fragment = f"#sha256={hashlib.sha256(index.sdist).hexdigest()}"


def test_a_newer_release_that_fits_is_marked_as_untried(index, output, caplog):
    publish_newer(index)
    assert cli.main(["build", "v0.99.1", "-o", str(output)]) == 0
    assert "untried" in caplog.text
    with zipfile.ZipFile(next(output.glob("deepspeed-0.99.1+dw.*"))) as wheel:
        [metadata] = [name for name in wheel.namelist() if name.endswith("/METADATA")]
        assert b"untried" in wheel.read(metadata)
        assert b"untried" in wheel.read("deepspeed/git_version_info_installed.py")


def test_a_newer_release_needs_the_indexs_checksum(index, fails, tmp_path):
    publish_newer(index)
    (tmp_path / "other").write_bytes(index.sdist + b"\0")
    assert "wrong checksum" in fails("0.99.1", "--sdist", tmp_path / "other")
    index.sdist += b"\0"
    assert "wrong checksum" in fails("0.99.1")
    index.fragment = ""
    assert "gives no SHA-256" in fails("0.99.1")
    assert "not listed" in fails("0.99.2")


def test_a_newer_release_that_does_not_fit(index, fails):
    publish_newer(index, lambda data: data.replace(b"def jit_load(", b"def compile("))
    assert "The fix builders does not find OpBuilder.jit_load" in fails("0.99.1")
