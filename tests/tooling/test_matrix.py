"""How the matrix reads outcomes, and how it sums up every release."""

import pytest

from tools import every_release, matrix_results

CHECKS = {"One": ("tests/a/test_b.py::test_c",)}


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        (["", "<skipped/>"], "passed"),
        (["", "<failure/>"], "FAILED"),
        (["<skipped/>"], "FAILED"),
        ([], "FAILED"),
    ],
)
def test_a_check_needs_a_pass_and_no_failure(children, expected):
    cases = "".join(
        f'<testcase classname="tests.a.test_b" name="test_c[{index}]">{child}</testcase>'
        for index, child in enumerate(children)
    )
    assert matrix_results.outcomes(CHECKS, f"<all>{cases}</all>".encode()) == {"One": expected}


def test_a_failure_stands_out_from_its_series():
    versions = ["0.15.1", "0.15.0", "0.14.3", "0.14.2", "0.14.1", "0.14.0"]
    results = {each: dict.fromkeys(every_release.COLUMNS, "passed") for each in versions}
    results["0.14.2"] = {"Builds": "FAILED"}
    assert every_release.table(versions, results).splitlines()[2:] == [
        "| 0.15.0 to 0.15.1 | 2 | passed | passed | passed | passed |",
        "| 0.14.3 | 1 | passed | passed | passed | passed |",
        "| 0.14.2 | 1 | FAILED | not run | not run | not run |",
        "| 0.14.0 to 0.14.1 | 2 | passed | passed | passed | passed |",
    ]
