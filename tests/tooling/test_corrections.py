"""The page of corrections, which is made from the table of fixes."""

import re

import pytest

from deepwheel.release.matrix import RELEASES
from deepwheel.runtime.compat.fixes import FIXES, Fix, Harm
from tools import corrections
from tools.paths import ROOT


@pytest.mark.parametrize(
    ("specifier", "words"),
    [
        ("", "all"),
        ("<0.13", "up to 0.12.6"),
        (">0.16.9", "from 0.17.0"),
        (">=0.14.1,<0.20", "0.14.1 to 0.19.9"),
        (">=0.17.5,<0.17.6", "0.17.5"),
        ("<0.15,!=0.14.2", "up to 0.14.1, 0.14.3 to 0.14.5"),
    ],
)
def test_releases_in_words(specifier, words):
    assert corrections.in_words(specifier) == words


def test_wrong_results_come_first_and_are_summed_up_by_release():
    fixes = [
        Fix("halts", "", "", "", Harm.STOPS, "It halts."),
        Fix("drifts", "", "", "", Harm.WRONG, "A | B.", releases="<0.12"),
        Fix("always", "", "", "", Harm.WRONG, "It is off."),
    ]
    lines = corrections.page(fixes).splitlines()
    first = next(index for index, line in enumerate(lines) if line.startswith("|"))
    cells = [line[2:].split(" | ")[:3] for line in lines[first : first + 6]]
    assert cells[:1] + cells[2:] == [
        ["", "0.11.2", "0.12.6"],
        ["**Wrong results**", "2", "1"],
        ["**Needless stops**", "1", "1"],
        ["`always`", "x", "x"],
        ["`drifts`", "x", ""],
    ]
    wrong, stop = r"| A \| B. | 0.11.2 | `drifts` |", "| It halts. | all | `halts` |"
    assert lines.index(wrong) < lines.index(stop)


def test_a_stale_page_is_found_and_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(corrections, "PAGE", tmp_path / "page.md")
    corrections.PAGE.write_text(corrections.page(FIXES[1:]), encoding="utf-8")
    found = [corrections.is_current(rewrite=each) for each in (False, True, False)]
    assert found == [False, True, True]


def test_each_fix_has_its_own_name_a_symptom_and_a_release():
    assert len({fix.name for fix in FIXES}) == len(FIXES)
    assert [
        fix.name for fix in FIXES if not (fix.symptom and corrections.in_words(fix.releases))
    ] == []


def test_the_docs_name_the_listed_releases():
    page = (ROOT / "docs/compatibility.md").read_text("utf-8")
    paragraph = page.partition("**listed**")[2].partition("\n\n")[0]
    assert re.findall(r"\d+\.\d+\.\d+", paragraph) == [each.version for each in RELEASES[::-1]]
