"""Makes docs/corrections.md from the table of fixes."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from packaging.specifiers import SpecifierSet

from deepwheel.release.matrix import RELEASES, TRIED
from deepwheel.runtime.compat.fixes import FIXES, Fix, Harm

from .matrix_results import markdown_table
from .paths import ROOT

PAGE = ROOT / "docs/corrections.md"

_OLDEST_FIRST = [release.version for release in reversed(TRIED)]
_INTRODUCTION = """\
<!-- `python3 dev.py lint --fix` writes this page from python/deepwheel/runtime/compat/fixes. -->
# Corrections

An app that pins a DeepSpeed release never gets the fixes of later ones. deepwheel corrects each
fault below on every release that has it, through [the hook](hook.md). A symptom is what stock
DeepSpeed does.
"""
_SUMMARY = """\
## By release

Read down the column of your release. It counts the faults that we correct there, then marks each
fix of a wrong result. The columns are the [listed releases](compatibility.md); the later tables
cover the others too.
"""
_SECTIONS = {
    Harm.WRONG: ("Wrong results", "Stock DeepSpeed gives a wrong result or loses data."),
    Harm.STOPS: ("Needless stops", "Stock DeepSpeed raises an error, hangs or ends the process."),
    Harm.LACKS: ("Our ops", "These fixes bring in our ops, or save time."),
}


def _applies(specifier: str, version: str) -> bool:
    return version in SpecifierSet(specifier)


def in_words(specifier: str) -> str:
    """Says which releases a version specifier covers, by the first and last of each run."""
    parts = []
    for is_in, run in itertools.groupby(_OLDEST_FIRST, lambda each: _applies(specifier, each)):
        versions = list(run)
        first, last = versions[0], versions[-1]
        is_open_below, is_open_above = first == _OLDEST_FIRST[0], last == _OLDEST_FIRST[-1]
        if not is_in:
            continue
        if is_open_above:
            parts.append("all" if is_open_below else f"from {first}")
        elif first == last:
            parts.append(first)
        else:
            parts.append(f"up to {last}" if is_open_below else f"{first} to {last}")
    return ", ".join(parts)


def _summary(fixes: Sequence[Fix]) -> str:
    """Returns a column for each listed release. Fixes for the same ones share a row."""
    versions = [release.version for release in reversed(RELEASES)]
    rows = []
    for harm in (Harm.WRONG, Harm.STOPS):
        specifiers = [fix.releases for fix in fixes if fix.harm is harm]
        counts = (sum(_applies(each, version) for each in specifiers) for version in versions)
        rows.append([f"**{_SECTIONS[harm][0]}**", *map(str, counts)])
    names: dict[tuple[bool, ...], list[str]] = defaultdict(list)
    for fix in fixes:
        if fix.harm is Harm.WRONG:
            names[tuple(_applies(fix.releases, each) for each in versions)].append(f"`{fix.name}`")
    for marks in sorted(filter(any, names), reverse=True):
        rows.append([" ".join(names[marks]), *("x" * mark for mark in marks)])
    return f"{_SUMMARY}\n{markdown_table(['', *versions], rows)}"


def _section(harm: Harm, fixes: Sequence[Fix]) -> str:
    title, meaning = _SECTIONS[harm]
    rows = [
        [fix.symptom.replace("|", "\\|"), in_words(fix.releases), f"`{fix.name}`"]
        for fix in fixes
        if fix.harm is harm
    ]
    return f"## {title}\n\n{meaning}\n\n{markdown_table(['Symptom', 'Releases', 'Fix'], rows)}"


def page(fixes: Sequence[Fix] = FIXES) -> str:
    return "\n".join([_INTRODUCTION, _summary(fixes), *(_section(each, fixes) for each in Harm)])


def is_current(*, rewrite: bool) -> bool:
    """Whether the page matches the table of fixes, after rewriting it if asked."""
    if rewrite:
        PAGE.write_bytes(page().encode())
    elif not PAGE.exists() or PAGE.read_text(encoding="utf-8") != page():
        print(f"{PAGE.name} is stale. Run: python3 dev.py lint --fix", flush=True)
        return False
    return True


if __name__ == "__main__":
    is_current(rewrite=True)
