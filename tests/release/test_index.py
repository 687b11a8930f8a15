"""Tests `deepwheel index` by resolving and installing from it with pip and uv."""

import hashlib
import json
import shutil
import sys
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin

import pytest

from deepwheel import __version__, cli
from deepwheel.release.index import write_index

from ..support.installs import whole_release
from ..support.machine import require_x86_linux
from ..support.processes import run
from .environments import UV
from .made_up import wheel_of


class Links(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "a":
            self.links.append(dict(attributes))

    def handle_data(self, data):
        if self.lasttag == "a":
            self.links[-1].setdefault("text", data)


def pips_choice(*arguments):
    dry_run = ("install", "--dry-run", "--no-deps", "--ignore-installed", "-q", "--report", "-")
    [chosen] = json.loads(run(sys.executable, "-m", "pip", *dry_run, *arguments).stdout)["install"]
    return unquote(chosen["download_info"]["url"])


@pytest.mark.parametrize("release", ["0.11.2", "0.12.6", "0.13.1", "0.17.5"])
@pytest.mark.slow(group="packaging")
def test_every_windows_python_gets_the_same_file(release, tmp_path):
    require_x86_linux()
    where = ("--index-url", whole_release() / "simple", "--platform", "win_amd64")
    found = {
        pips_choice(f"deepspeed=={release}", *where, "--python-version", python, "-t", tmp_path)
        for python in ("3.9", "3.10", "3.11", "3.12", "3.13")
    }
    name = f"deepspeed-{release}+dw.{__version__}-py3-none-win_amd64.whl"
    assert found == {f"file://{whole_release() / name}"}


@pytest.mark.slow(group="packaging")
def test_an_apps_pin_gets_our_wheel_and_not_pypis_sdist(serve, tmp_path):
    require_x86_linux()
    address, asked = serve(whole_release())
    extra = ("--extra-index-url", f"{address}simple/")
    assert pips_choice("deepspeed==0.17.1", *extra).startswith(f"{address}deepspeed-0.17.1+dw.")
    (tmp_path / "in.txt").write_text("deepspeed==0.17.1")
    asked.clear()
    locked = run(
        UV, "pip", "compile", "--no-cache", "--no-deps", tmp_path / "in.txt", *extra
    ).stdout
    assert f"deepspeed==0.17.1+dw.{__version__}" in locked
    assert [path for path in asked if path.endswith(".whl")] == []  # The metadata was enough.


@pytest.mark.slow(group="packaging")
def test_the_nvshmem_extras(tmp_path):
    require_x86_linux()

    def nvidia_packages(extra, platform):
        (tmp_path / "in.txt").write_text(f"deepspeed{extra}==0.20.4")
        (tmp_path / "no.txt").write_text("torch; sys_platform == 'never'")
        command = (UV, "pip", "compile", tmp_path / "in.txt", "--override", tmp_path / "no.txt")
        where = ("--extra-index-url", whole_release() / "simple", "--python-platform", platform)
        lines = run(*command, *where).stdout.splitlines()
        return [line.partition("=")[0] for line in lines if line.startswith("nvidia-nvshmem")]

    assert nvidia_packages("", "x86_64-manylinux_2_28") == []
    assert nvidia_packages("[nvshmem-cu12]", "windows") == []
    assert nvidia_packages("[nvshmem-cu11]", "aarch64-manylinux_2_28") == []
    for cuda in (11, 12, 13):
        found = nvidia_packages(f"[nvshmem-cu{cuda}]", "x86_64-manylinux_2_28")
        assert found == [f"nvidia-nvshmem-cu{cuda}"]


def test_files_that_are_hosted_elsewhere(serve, tmp_path, pip_settings):
    files, site = tmp_path / "files", tmp_path / "site"
    wheel_of(files / "v1", name="My_Demo", fields="Requires-Python: >=3\n")
    wheel_of(files / "v2", name="My_Demo", version="2.0", fields="Requires-Python: <3\n")
    hosted, asked = serve(files)
    assert cli.main(["index", str(files), "--base-url", f" {hosted.rstrip('/')} "]) == 0
    shutil.move(files / "simple", site / "simple")
    chosen = pips_choice("my.demo", "--index-url", f"{serve(site)[0]}simple/")
    assert chosen == f"{hosted}v1/My_Demo-1.0-py3-none-any.whl"
    assert [path for path in asked if "v2" in path] == []


def test_odd_names_stay_text(tmp_path):
    folder, python = tmp_path / "<b>é &amp; #1 100%?'\"", '>=3"><script>'
    wheel = wheel_of(
        folder, tag="1<img src=x>&-py3-none-any", fields=f"Requires-Python: {python}\n"
    )
    page = write_index(tmp_path) / "demo/index.html"
    found = Links(page)
    assert found.tags == {"html", "head", "meta", "title", "body", "a", "br"}
    [link] = found.links
    address, digest = urldefrag(urljoin(page.as_uri(), link["href"]))
    assert (unquote(address), link["text"]) == (f"file://{wheel}", wheel.name)
    assert digest == f"sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    assert link["data-requires-python"] == python
    metadata = wheel.with_name(f"{wheel.name}.metadata").read_bytes()
    assert link["data-core-metadata"] == f"sha256={hashlib.sha256(metadata).hexdigest()}"


def test_a_second_run_drops_what_is_gone_and_keeps_the_users_files(tmp_path, refused):
    gone = wheel_of(tmp_path, name="deepspeed", version="0.17.5+dw.1", tag="py3-none-win_amd64")
    wheel_of(tmp_path)
    write_index(tmp_path)
    gone.rename(tmp_path / "away")
    write_index(tmp_path)
    assert sorted(each.name for each in (tmp_path / "simple").iterdir()) == ["demo", "index.html"]
    assert not (tmp_path / "index.html").exists()

    (tmp_path / "index.html").write_text("mine")
    write_index(tmp_path)
    (tmp_path / "away").rename(gone)
    assert "Move it away" in refused("index", tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"
    assert not (tmp_path / "simple/deepspeed").exists()


@pytest.mark.parametrize(
    "url",
    [
        "files.test/x",
        "javascript:alert(1)",
        "https://u:secret@files.test",
        "http://a/?b",
        "http://[",
    ],
)
@pytest.mark.parametrize("option", ["--base-url", "--page-url"])
def test_a_bad_address(tmp_path, refused, option, url):
    wheel_of(tmp_path)
    message = refused("index", tmp_path, option, url)
    assert f"{option} must be" in message
    assert "secret" not in message


def test_a_folder_that_cannot_be_listed(tmp_path, refused):
    assert "holds no wheel" in refused("index", tmp_path)
    wheel_of(tmp_path / "a")
    wheel_of(tmp_path / "b")
    assert "the same name" in refused("index", tmp_path)
