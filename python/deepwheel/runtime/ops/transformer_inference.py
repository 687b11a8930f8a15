"""DeepSpeed's transformer_inference op.

Its functions use their tensors' dtype, whatever the name's suffix. Only dequantize_* takes its
output dtype from the suffix.
"""

from __future__ import annotations

from functools import partial

import torch

from .inference import context, matmuls, pointwise, reshaping, rope

gated_activation = pointwise.gated_activation
layer_norm = pointwise.layer_norm
_layer_norm_residual = pointwise.layer_norm_residual
layer_norm_residual_store_pre_ln_res = pointwise.layer_norm_residual_store_pre_ln_res
rms_norm = pointwise.rms_norm
pre_rms_norm = pointwise.pre_rms_norm
_vector_add = pointwise.vector_add
moe_res_matmul = pointwise.moe_res_matmul
apply_rotary_pos_emb = rope.apply_rotary_pos_emb
reset_cache = release_workspace = context.forget
retake_workspace = context.retake_workspace
softmax_context_int8 = context.attend_without_cache

# DeepSpeed's Python asks for these two, and for layer_norm by type, though its own op lacks them.
vector_matmul_int8 = matmuls.vector_matmul
fused_gemm_gelu_int8 = matmuls.fused_gemm_gelu

_TYPED = (
    *(pointwise.bias_add, pointwise.bias_gelu, pointwise.bias_relu, pointwise.bias_residual),
    *(pointwise.residual_add_bias, pointwise.layer_norm),
    *(matmuls.qkv_gemm, matmuls.rms_qkv_gemm, matmuls.mlp_gemm, matmuls.rms_mlp_gemm),
    *(matmuls.vector_matmul, matmuls.linear_layer, matmuls.fused_gemm_gelu),
    *(matmuls.einsum_sec_sm_ecm, reshaping.add_padding, reshaping.pad_transform),
    *(context.softmax, context.softmax_context, context.allocate_workspace),
    context.repeat_kv_cache,
)

for _suffix in ("fp32", "fp16", "bf16"):
    globals().update({f"{function.__name__}_{_suffix}": function for function in _TYPED})

dequantize_fp32 = partial(matmuls.dequantize, dtype=torch.float32)
dequantize_fp16 = partial(matmuls.dequantize, dtype=torch.float16)
dequantize_bf16 = partial(matmuls.dequantize, dtype=torch.bfloat16)
