"""The manual's links lead somewhere, and the errors that it quotes are ones that we raise."""

import re

import pytest

from tools.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []


def test_quoted_errors_are_in_the_source():
    files = (*ROOT.glob("python/**/*.py"), *ROOT.glob("src/**/*.cpp"))
    source = re.sub(r'"\s+f?"', "", "".join(each.read_text("utf-8") for each in files))
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", page[page.index("## Installing") :])
    assert len(quoted) > 20
    assert [text for text in quoted if text not in source] == []
