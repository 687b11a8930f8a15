"""One module for each DeepSpeed op, with the functions that DeepSpeed's Python calls on it."""

from __future__ import annotations

import importlib
import json
from pathlib import Path
from types import ModuleType

# Each op's name, which is also its module's, and DeepSpeed's builder for it.
_BUILDERS = {
    "async_io": "AsyncIOBuilder",
    "cpu_adagrad": "CPUAdagradBuilder",
    "cpu_adam": "CPUAdamBuilder",
    "cpu_lion": "CPULionBuilder",
    "evoformer_attn": "EvoformerAttnBuilder",
    "fp_quantizer": "FPQuantizerBuilder",
    "fused_adam": "FusedAdamBuilder",
    "fused_lamb": "FusedLambBuilder",
    "fused_lion": "FusedLionBuilder",
    "inference_core_ops": "InferenceCoreBuilder",
    "pin_memory": "PinMemoryBuilder",
    "quantizer": "QuantizerBuilder",
    "ragged_ops": "RaggedUtilsBuilder",
    "random_ltd": "RandomLTDBuilder",
    "reflow_cpu_adam": "ReflowCPUAdamBuilder",
    "reflow_cpu_lion": "ReflowCPULionBuilder",
    "sparse_attn": "SparseAttnBuilder",
    "spatial_inference": "SpatialInferenceBuilder",
    "stochastic_transformer": "StochasticTransformerBuilder",
    "transformer": "TransformerBuilder",
    "transformer_inference": "InferenceBuilder",
    "utils": "UtilsBuilder",
}

# The build writes the manifest. DS_BUILD_<OP>=0 puts an op on this list.
_LEFT_OUT = json.loads((Path(__file__).parent.parent / "manifest.json").read_bytes())["left_out"]
SUPPLIED = {name: builder for name, builder in _BUILDERS.items() if name not in _LEFT_OUT}


def load(name: str) -> ModuleType:
    """Imports an op's module.

    It also loads the native library, so that a broken install fails here and not in mid-training.
    """
    from ..native import library

    library.instruction_set()
    return importlib.import_module(f".{name}", __name__)
