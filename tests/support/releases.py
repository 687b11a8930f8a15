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


def warm_up_as_zero_does(optimizer):
    """Old releases make ZeRO's state with a step on zeros, which counts and decays."""
    if is_release("<0.13.2"):
        params = [each for group in optimizer.param_groups for each in group["params"]]
        grads = [each.grad for each in params]
        for each in params:
            each.grad = each.grad * 0
        optimizer.step()
        for each, grad in zip(params, grads):
            each.grad = grad
