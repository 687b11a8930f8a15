"""The fixes to `deepspeed.linear` and the FP quantizer."""

from .fix import ENGINE, Fix

_FP_QUANTIZE = "ops.fp_quantizer.quantize"
_QUANTIZED = "linear.quantization"
_LORA = "linear.optimized_linear"
_HAS_LINEAR = ">=0.14.2"
_EARLY_LORA, _LATER_LORA = ">=0.14.2,<0.14.5", ">=0.14.5"

FIXES = (
    Fix(
        name="fp-no-zero",
        function="linear.fp_quantize.drop_zero",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize",
        releases=">=0.14.1,<0.20",
    ),
    Fix(
        name="fp-quantize",
        function="linear.fp_quantize.accept_any_tensor",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.quantize FP_Quantize.dequantize fp_quant_module",
        releases=">=0.14.1",
    ),
    Fix(
        name="fp-move",
        function="linear.fp_quantize.move_only_tensors",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.to",
        releases=">=0.14.5",
    ),
    Fix(
        name="fp8-matmul",
        function="linear.fp_quantize.multiply_natively",
        inside_deepspeed="ops.fp_quantizer.fp8_gemm ops.fp_quantizer",
        targets="matmul_fp8",
        releases=">=0.14.5",
    ),
    Fix(
        name="quantized-anywhere",
        function="linear.parameters.quantize_anywhere",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter._ensure_quantized QuantizedParameter.dequantized "
        "QuantizedParameter.to",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-copy",
        function="linear.parameters.copy_whole",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter.__setstate__ QuantizedParameter.__deepcopy__",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-linear",
        function="linear.layers.multiply_packed",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedLinear.forward",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-load",
        function="linear.loading.load_any_weight",
        inside_deepspeed=_LORA,
        targets="QuantizedLinear LoRAOptimizedLinear",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-bias",
        function="linear.layers.accept_any_layer",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.init_lora OptimizedLinear.__new__",
        releases=_LATER_LORA,
    ),
    Fix(
        name="lora-forward",
        function="linear.layers.gather_packed",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.forward LoRAOptimizedLinear.full_weight",
        releases=_LATER_LORA,
    ),
    Fix(
        name="lora-offload",
        function="linear.engine.offload_any_base",
        inside_deepspeed=ENGINE,
        targets="*._optimized_linear_offload_setup *._configure_distributed_model "
        "*._set_client_model",
        releases=_LATER_LORA,
    ),
    Fix(
        name="zero-dtype",
        function="linear.engine.put_floats_first",
        inside_deepspeed=ENGINE,
        targets="*._configure_zero_optimizer ~_convert_to_zero_parameters",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-checkpoint",
        function="linear.engine.save_every_shard",
        inside_deepspeed=ENGINE,
        targets="*.save_checkpoint *.load_module_state_dict FROZEN_PARAM_FRAGMENTS",
        releases=_LATER_LORA,
    ),
    Fix(
        name="early-lora-device",
        function="linear.early_lora.name_the_device",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.__init__ device",
        releases=">=0.14.2,<0.14.3",
    ),
    Fix(
        name="early-lora-load",
        function="linear.early_lora.load_own_part",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear base_weight zero_shards sharded_weight_size",
        releases=_EARLY_LORA,
    ),
    Fix(
        name="early-lora-shards",
        function="linear.early_lora.keep_every_shard",
        inside_deepspeed=ENGINE,
        targets="*._broadcast_model *.save_checkpoint *.load_module_state_dict param_names "
        "FROZEN_PARAM_FRAGMENTS ~base_weight",
        releases=_EARLY_LORA,
    ),
    Fix(
        name="linear-init",
        function="linear.context.convert_after_loading",
        inside_deepspeed="linear.context_manager",
        targets="Init.__enter__ Init.__exit__ init_lora",
        releases=_LATER_LORA,
    ),
)
