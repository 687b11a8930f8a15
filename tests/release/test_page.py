"""Tests the install page in Chromium."""

import itertools
import json
import os
import shlex
import venv

import pytest
from playwright.sync_api import sync_playwright

from deepwheel import __version__
from deepwheel.release.index import write_index

from ..support.installs import NEWEST, VERSIONS, whole_release
from ..support.machine import require_program, require_x86_linux
from ..support.processes import run
from .environments import UV, another_deepspeed, lend_torch
from .made_up import wheel_of

pytestmark = [pytest.mark.slow(group="packaging"), pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser():
    require_x86_linux()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture
def visit(browser):
    """The page must raise no error, and ask for nothing but itself."""
    contexts, troubles = [], []

    def open_page(address, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", troubles.append)
        page.on("request", lambda each: each.is_navigation_request() or troubles.append(each.url))
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert troubles == []


def choose(page, **choices):
    for name, label in choices.items():
        page.select_option(f"#{name}", label=label)
    return page.inner_text("#command").splitlines()


def run_typed(command, environment, folder):
    path = os.pathsep.join(map(str, (environment / "bin", UV.parent, os.defpath)))
    return run("bash", "-c", command, cwd=folder, PATH=path, VIRTUAL_ENV=environment)


@pytest.fixture
def environment(tmp_path):
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    lend_torch(tmp_path / "env")
    return tmp_path / "env"


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_copied_command_replaces_another_build(visit, serve, environment, tmp_path, installer):
    page = visit(serve(whole_release())[0], permissions=["clipboard-read", "clipboard-write"])
    choose(page, system="Linux or WSL", release="0.17.5", installer=installer)
    page.click("#copy")
    page.get_by_text("Copied").wait_for()
    run(environment / "bin/pip", "install", another_deepspeed(tmp_path, "0.17.5+e1560d84"))
    run_typed(page.evaluate("navigator.clipboard.readText()"), environment, tmp_path)
    report = json.loads(run(environment / "bin/ds_doctor", "--json", cwd=tmp_path).stdout)
    assert report["deepspeed"] == f"0.17.5+dw.{__version__}"
    assert not list(environment.glob("lib/*/site-packages/deepspeed/stale.py"))


def test_every_command_works_without_scripts(visit, environment):
    page = visit((whole_release() / "index.html").as_uri(), java_script_enabled=False)
    assert not page.is_visible("#chooser")
    assert page.locator("#torch pre:visible").count() > 10
    commands = page.locator("#deepspeed pre:visible").all_inner_texts()
    for command, version in zip(commands, (v for v in VERSIONS for _ in range(2)), strict=True):
        assert "--only-binary deepspeed" in command
        result = run_typed(f"{command} --dry-run", environment, whole_release())
        assert (
            f"{version}+dw.{__version__}" in (result.stdout + result.stderr).rpartition("Would")[2]
        )


@pytest.mark.parametrize(
    ("system", "card", "build"),
    [
        ("Windows", "GTX 10, P100", "cu126"),
        ("Windows", "RTX 50", "cu130"),
        ("Windows", "No NVIDIA card", "cpu"),
        ("Linux or WSL", "V100", "cu126"),
        ("Linux or WSL", "RTX 30, RTX 40, A100", "cu130"),
        ("Linux on Arm", "H100, H200", "cu130"),
        ("Linux on Arm", "GTX 10, P100", None),
    ],
)
def test_the_torch_fits_the_card(visit, system, card, build):
    page = visit((whole_release() / "index.html").as_uri())
    for installer in ("pip", "uv"):
        *torch, deepspeed = choose(page, system=system, card=card, installer=installer)
        assert f"deepspeed=={NEWEST}+dw." in deepspeed
        assert {line.rpartition("/")[2] for line in torch} == ({build} if build else set())
        assert all(line.startswith(installer) for line in (*torch, deepspeed))
    assert ("no build" in page.inner_text("#remark")) == (build is None)


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_torch_commands_keep_a_speech_app_whole(visit, tmp_path, installer):
    page = visit((whole_release() / "index.html").as_uri())
    *commands, _ = choose(page, system="Windows", card="GTX 10, P100", installer=installer)

    def trio(folder, version):
        needs = f"Requires-Dist: torch=={version}\nRequires-Dist: numpy\n"
        return [
            wheel_of(folder, name=name, version=version, fields=needs * (name != "torch"))
            for name in ("torch", "torchaudio", "torchvision")
        ]

    trio(index := tmp_path / "index", "2.14.1+cu126")
    wheel_of(index, name="torch", version="2.15.0+cu126")  # It has no torchaudio yet.
    wheel_of(index, name="numpy", version="2.0")
    venv.create(tmp_path / "env", with_pip=True, symlinks=True)
    pip = tmp_path / "env/bin/pip"
    run(pip, "install", *trio(tmp_path, "2.16.0"), wheel_of(tmp_path, name="numpy"))
    for words, _, _ in (each.rpartition(" ") for each in commands):  # Our index stands in.
        run_typed(f"{words} {write_index(index).as_uri()}", tmp_path / "env", tmp_path)
    frozen = run(pip, "list", "--format", "freeze").stdout
    assert (frozen.count("==2.14.1+cu126"), "numpy==1.0" in frozen) == (3, True)


def test_only_what_is_there_is_offered(visit, tmp_path):
    builds = ("0.17.5+dw.0.9", "0.17.5+dw.0.10", "0.17.5+e1560d84")
    for version, tag in (*itertools.product(builds, ["win_amd64"]), ("0.14.0+dw.1", "<b>odd")):
        wheel_of(tmp_path, name="deepspeed", version=version, tag=f"py3-none-{tag}")
    wheel_of(
        tmp_path, name="deepspeed", version="0.11.2+dw.1", tag="py3-none-manylinux_2_17_x86_64"
    )
    write_index(tmp_path)
    page = visit((tmp_path / "index.html").as_uri(), viewport={"width": 360, "height": 700})
    assert page.locator("#release option").all_inner_texts() == ["0.17.5", "0.11.2"]
    assert '"deepspeed==0.17.5+dw.0.10"' in choose(page, system="Windows")[0]
    assert "no wheel" in choose(page, release="0.11.2")[0]
    assert page.is_disabled("#copy")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize("is_given", [False, True])
def test_an_odd_address_stays_text_in_the_page_and_the_shell(visit, tmp_path, is_given):
    folder = tmp_path / '<b>é $HOME `id` & "it\'s" !'
    wheel_of(folder, name="deepspeed", version="0.17.5+dw.1", tag="py3-none-manylinux_2_17_x86_64")
    write_index(folder, page_url=f"file://{folder}" if is_given else None)
    page = visit((folder / "index.html").as_uri())
    assert page.locator("b").count() == 0
    [command] = choose(page)
    words = run("bash", "-c", f"printf '%s\\n' {command}").stdout.splitlines()
    assert words == shlex.split(command)
    assert words[-1].lower() == f"{folder.as_uri()}/simple/".lower()
