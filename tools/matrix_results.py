"""Reads the outcomes of the matrix's checks, and writes their tables into the docs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from .paths import BUILD, ROOT

FOLDER, PAGE = BUILD / "matrix", ROOT / "docs/compatibility.md"
NOT_RUN, FAILED = "not run", "FAILED"
# The report must name each test's file, and pytest must leave nothing in the checkout.
PYTEST = ("pytest", "-q", "-p", "no:cacheprovider", "-o", "addopts=", "-o", "junit_family=xunit1")
Outcomes = dict[str, str]  # by check


def outcomes(checks: Mapping[str, Sequence[str]], junit: bytes) -> Outcomes:
    """Reads pytest's report. A check passes if each of its tests passed a case and failed none."""
    cases = {
        f"{case.get('classname', '').replace('.', '/')}.py::{case.get('name')}": case
        for case in ElementTree.fromstring(junit).iter("testcase")
    }

    def outcome(tests: Sequence[str]) -> str:
        remarks = []
        for test in tests:
            found = [case for name, case in cases.items() if name.startswith(test)]
            tags = [{child.tag for child in case} for case in found]
            if any(each & {"failure", "error"} for each in tags) or all(
                "skipped" in each for each in tags
            ):
                return FAILED
            remarks += [each.get("value", "") for case in found for each in case.iter("property")]
        return remarks[0] if remarks else "passed"

    return {check: outcome(tests) for check, tests in checks.items()}


def verdict(found: Outcomes) -> str:
    failed = ", ".join(check for check, outcome in found.items() if outcome == FAILED)
    return f"{FAILED}: {failed}" if failed else "passed"


def kept(name: str, results: dict[str, Outcomes], *, is_partial: bool) -> dict[str, Outcomes]:
    """Saves a run's results and returns them. A partial run's are added to the earlier ones."""
    file = FOLDER / f"{name}.json"
    earlier = json.loads(file.read_bytes()) if is_partial and file.exists() else {}
    file.write_text(json.dumps(merged := {**earlier, **results}), encoding="utf-8")
    return merged


def markdown_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (head, ["---"] * len(head), *rows))


def write_page(mark: str, text: str) -> None:
    """Replaces what stands between `<!-- mark -->` and `<!-- /mark -->` on the page."""
    between = rf"(?s)(?<=<!-- {mark} -->\n).*(?=<!-- /{mark} -->)"
    PAGE.write_text(re.sub(between, lambda _: text, PAGE.read_text("utf-8")), encoding="utf-8")


def end_if_failed(results: dict[str, Outcomes]) -> None:
    if any(FAILED in each.values() for each in results.values()):
        raise SystemExit(f"Some checks failed. Their output is in {FOLDER}.")
