"""What this machine has for the tests."""

import os
import shutil
import sys
import sysconfig

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def require(condition, what):
    """In CI a missing tool is a failure. Elsewhere the test is skipped."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_program(name):
    require(shutil.which(name), f"{name} on PATH")
    return shutil.which(name)


def require_model(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        require(False, f"{name} from Hugging Face ({error})")


def require_x86_linux():
    require(sysconfig.get_platform() == "linux-x86_64", "Linux on x86-64")
