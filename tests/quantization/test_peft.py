import importlib
import importlib.util

import pytest

from ..support.places import PLACES
from ..support.processes import in_fresh_process


def check_all(*arguments):
    importlib.import_module(f"{__package__}.peft_runs").check_all(*arguments)


@pytest.mark.by_system
@pytest.mark.parametrize("where", PLACES)
def test_adapters_and_merging_agree_with_peft(where, tmp_path):
    path = None
    if not importlib.util.find_spec("peft"):  # The GPU check brings it, and has no installs.
        from ..support import installs

        path = installs.alone(installs.PEFT)
    in_fresh_process(check_all, tmp_path, where, path=path)
