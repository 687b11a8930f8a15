"""Starts the simulation in every process that imports torch, with this folder on PYTHONPATH.

The machine then looks like a card owner's on Windows: it has a GPU, but no nvcc, nccl or triton.
"""

import ctypes
import os
import sys
from importlib.machinery import PathFinder


def load_torch(execute, module):
    runtime = ctypes.CDLL(os.environ["SIMULATED_CUDA_RUNTIME"], os.RTLD_GLOBAL)
    execute(module)
    import simulated_torch

    simulated_torch.install(runtime)
    module.distributed.distributed_c10d._NCCL_AVAILABLE = False
    del module._C._nccl_version


def load_with_no_toolkit(execute, module):
    execute(module)
    module.CUDA_HOME = None


LOADERS = {"torch": load_torch, "torch.utils.cpp_extension": load_with_no_toolkit}


class Hook:
    def find_spec(self, name, path, target=None):
        if name not in LOADERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: LOADERS[name](execute, module)
        return spec


sys.meta_path.insert(0, Hook())
sys.modules["triton"] = None
