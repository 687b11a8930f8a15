import sys

from ..support import installs
from ..support.processes import run


def test_the_optimizer_and_engine_tests_pass_on_the_oldest_release():
    tests = ("tests/optimizers", "tests/training/test_engine.py")
    quick = (
        "--ignore",
        "tests/optimizers/test_limits.py",
        "-k",
        "not DLPack and not emulator and not two_ranks",
    )
    path = installs.our_wheel(installs.OLDEST)
    run(sys.executable, "-m", "pytest", "-q", *tests, *quick, PYTHONPATH=path)
