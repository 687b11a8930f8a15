"""Renders the install page. Its tables hold every command, and its script only picks among them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path
from string import Template

from packaging.version import Version

from ..runtime.nvidia import torch_builds
from ..runtime.nvidia.torch_builds import TorchBuild
from .matrix import PLATFORMS, PYTHONS, Platform

GENERATOR = '<meta name="generator" content="deepwheel">'
INSTALLERS = ("pip", "uv")
NO_CARD = "No NVIDIA card"
# Each group of cards, and the lowest compute capability in it.
CARDS = {
    "GTX 10, P100": 60,
    "V100": 70,
    "GTX 16, RTX 20, T4": 75,
    "RTX 30, RTX 40, A100": 80,
    "H100, H200": 90,
    "B200": 100,
    "RTX 50": 120,
}

Offers = dict[Version, list[Platform]]


def offers(wheels: Iterable[tuple[Version, str]]) -> Offers:
    """Picks the latest build of each release on each platform, from (version, tag) pairs."""
    latest = {(version.public, tag): version for version, tag in sorted(wheels)}
    found = {
        version: [
            each for each in PLATFORMS if latest.get((version.public, each.wheel_tag)) == version
        ]
        for version in sorted(set(latest.values()), reverse=True)
    }
    return {version: platforms for version, platforms in found.items() if platforms}


def _row(keys: Iterable[str], title: str, remark: str, commands: Iterable[str]) -> str:
    """Renders one table row. `title` and `commands` are already HTML."""
    lines = "".join(
        f'<pre data-installer="{installer}">{command}</pre>'
        for installer, command in zip(INSTALLERS, commands)
    )
    return (
        f'<tr data-for="{escape("|".join(keys))}"><th scope="row">{title}</th>'
        f'<td>{lines}<p class="remark">{escape(remark)}</p></td></tr>\n'
    )


def _deepspeed_rows(offered: Offers, page_url: str) -> Iterator[str]:
    index = f'<span class="index">{escape(page_url or "./")}simple/</span>'
    for version, platforms in offered.items():
        words = f'"deepspeed=={version}" --only-binary deepspeed --extra-index-url "'
        commands = [
            f'{escape(f"{torch_builds.install_words(each)} {words}")}{index}"'
            for each in INSTALLERS
        ]
        keys = [f"{each.name}:{version.public}" for each in platforms]
        systems = ", ".join(each.title for each in platforms)
        yield _row(keys, f"{escape(version.public)}<small>{escape(systems)}</small>", "", commands)


def _remark(build: TorchBuild | None) -> str:
    if build is None:
        return "PyTorch has no build for this card on this system."
    if build.cuda is None:
        return ""
    driver = torch_builds.OLDEST_DRIVER[build.cuda]
    return f"This torch needs at least NVIDIA driver {driver} and Python {build.oldest_python}."


def _torch_rows(platforms: list[Platform]) -> Iterator[str]:
    for platform in platforms:
        cards: dict[TorchBuild | None, list[str]] = {}
        for card, capability in CARDS.items():
            cards.setdefault(torch_builds.fitting(platform.name, capability), []).append(card)
        for build, names in {**cards, torch_builds.CPU: [NO_CARD]}.items():
            commands = (
                [escape("\n".join(build.commands(each))) for each in INSTALLERS] if build else []
            )
            title = f"{escape(platform.title)}<small>{escape(', '.join(names))}</small>"
            yield _row((f"{platform.name}:{n}" for n in names), title, _remark(build), commands)


def _options(titles: dict[str, str]) -> str:
    return "".join(
        f'<option value="{escape(value)}">{escape(title)}</option>'
        for value, title in titles.items()
    )


def render(offered: Offers, page_url: str) -> str:
    """Returns the page's HTML. `page_url` ends in a slash, or is empty if it is not known yet."""
    platforms = [each for each in PLATFORMS if any(each in some for some in offered.values())]
    template = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    where = "Run these in the folder that holds this page, or put its address in place of ./"
    return template.substitute(
        generator=GENERATOR,
        pythons=f"{PYTHONS[0]} to {PYTHONS[-1]}",
        systems=_options({each.name: each.title for each in platforms}),
        releases=_options({each.public: each.public for each in offered}),
        cards=_options({each: each for each in (*CARDS, NO_CARD)}),
        torch_rows="".join(_torch_rows(platforms)),
        deepspeed_rows="".join(_deepspeed_rows(offered, page_url)),
        no_address="" if page_url else f'<p id="no-address">{where}</p>',
    )
