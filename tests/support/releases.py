"""What differs between the DeepSpeed releases that a test may run on."""

import functools
from importlib.metadata import version

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version


@functools.cache
def is_release(specifier):
    return Version(version("deepspeed")).public in SpecifierSet(specifier)


def needs_release(specifier):
    return pytest.mark.skipif(not is_release(specifier), reason=f"needs DeepSpeed {specifier}")
