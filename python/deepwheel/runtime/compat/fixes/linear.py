"""The fixes to `deepspeed.linear` and the FP quantizer."""

from .fix import ENGINE, Fix, Harm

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
        harm=Harm.LACKS,
        symptom="The FP quantizer's [formats](quantization.md#the-floating-point-formats) have no "
        "code for zero in these releases. Our op uses the same ones there.",
        releases=">=0.14.1,<0.20",
    ),
    Fix(
        name="fp-quantize",
        function="linear.fp_quantize.accept_any_tensor",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.quantize FP_Quantize.dequantize fp_quant_module",
        harm=Harm.STOPS,
        symptom="`FP_Quantize` takes only bfloat16 on CUDA, does not check sizes, and keeps its "
        "last result alive.",
        releases=">=0.14.1",
    ),
    Fix(
        name="fp-move",
        function="linear.fp_quantize.move_only_tensors",
        inside_deepspeed=_FP_QUANTIZE,
        targets="FP_Quantize.to",
        harm=Harm.WRONG,
        symptom="`FP_Quantize.to()` casts the bytes of its scales as if they were numbers, and "
        "can fail before the first `quantize()`.",
        releases=">=0.14.5",
    ),
    Fix(
        name="fp8-matmul",
        function="linear.fp_quantize.multiply_natively",
        inside_deepspeed="ops.fp_quantizer.fp8_gemm ops.fp_quantizer",
        targets="matmul_fp8",
        harm=Harm.WRONG,
        symptom="`matmul_fp8` needs triton, or picks it where it cannot run. Its fallback "
        "misreads float32 scales, and does not keep to the scales that it is given.",
        releases=">=0.14.5",
    ),
    Fix(
        name="quantized-anywhere",
        function="linear.parameters.quantize_anywhere",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter._ensure_quantized QuantizedParameter.dequantized "
        "QuantizedParameter.to",
        harm=Harm.WRONG,
        symptom="A cast corrupts a `QuantizedParameter`. It is quantized only on an accelerator, "
        "and is not padded to whole groups.",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-copy",
        function="linear.parameters.copy_whole",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedParameter.__setstate__ QuantizedParameter.__deepcopy__",
        harm=Harm.STOPS,
        symptom="A copy of a `QuantizedParameter` fails or keeps the old memory alive, and "
        "pickling gives a plain `Parameter`.",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-linear",
        function="linear.layers.multiply_packed",
        inside_deepspeed=_QUANTIZED,
        targets="QuantizedLinear.forward",
        harm=Harm.LACKS,
        symptom="`QuantizedLinear` takes only bfloat16, dequantizes its whole weight, and keeps "
        "that copy. It now multiplies by the packed weight.",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="quantized-load",
        function="linear.loading.load_any_weight",
        inside_deepspeed=_LORA,
        targets="QuantizedLinear LoRAOptimizedLinear",
        harm=Harm.WRONG,
        symptom="Quantized and sharded layers cannot load float weights, and do not refuse a "
        "weight that was quantized with other settings. From 0.14.5, loading can turn trained "
        "LoRA adapters off.",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-bias",
        function="linear.layers.accept_any_layer",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.init_lora OptimizedLinear.__new__",
        harm=Harm.STOPS,
        symptom="LoRA layers refuse a bias, quantize only bfloat16, and truncate sizes that shard "
        "unevenly. `OptimizedLinear` does not pass `device` on to a quantized layer.",
        releases=_LATER_LORA,
    ),
    Fix(
        name="lora-forward",
        function="linear.layers.gather_packed",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.forward LoRAOptimizedLinear.full_weight",
        harm=Harm.LACKS,
        symptom="LoRA layers gather their base weight dequantized, and keep that copy for "
        "backward. They now gather it and move it to the GPU while it is still packed.",
        releases=_LATER_LORA,
    ),
    Fix(
        name="lora-offload",
        function="linear.engine.offload_any_base",
        inside_deepspeed=ENGINE,
        targets="*._optimized_linear_offload_setup *._configure_distributed_model "
        "*._set_client_model",
        harm=Harm.STOPS,
        symptom="Offloading a LoRA base weight fails unless it is quantized. It happens only "
        "after the whole model has moved to the GPU, and the next move undoes it.",
        releases=_LATER_LORA,
    ),
    Fix(
        name="zero-dtype",
        function="linear.engine.put_floats_first",
        inside_deepspeed=ENGINE,
        targets="*._configure_zero_optimizer ~_convert_to_zero_parameters "
        "~_allgather_params_coalesced",
        harm=Harm.STOPS,
        symptom="ZeRO mistakes the uint8 of a packed weight for the model's dtype, and older "
        "releases fail to gather a small one.",
        releases=_HAS_LINEAR,
    ),
    Fix(
        name="lora-checkpoint",
        function="linear.engine.save_every_shard",
        inside_deepspeed=ENGINE,
        targets="*.save_checkpoint *.load_module_state_dict FROZEN_PARAM_FRAGMENTS "
        "*._zero3_consolidated_16bit_state_dict",
        harm=Harm.WRONG,
        symptom="A checkpoint holds only the first rank's shard of each LoRA base weight. A "
        "checkpoint's float weights do not load into a quantized base.",
        releases=_LATER_LORA,
    ),
    Fix(
        name="early-lora-device",
        function="linear.early_lora.name_the_device",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear.__init__ device",
        harm=Harm.STOPS,
        symptom="A LoRA layer cannot be made without a GPU.",
        releases=">=0.14.2,<0.14.3",
    ),
    Fix(
        name="early-lora-load",
        function="linear.early_lora.load_own_part",
        inside_deepspeed=_LORA,
        targets="LoRAOptimizedLinear base_weight zero_shards sharded_weight_size",
        harm=Harm.STOPS,
        symptom="A LoRA layer cannot load a float weight into a quantized base, or a whole weight "
        "into a sharded one.",
        releases=_EARLY_LORA,
    ),
    Fix(
        name="early-lora-shards",
        function="linear.early_lora.keep_every_shard",
        inside_deepspeed=ENGINE,
        targets="*._broadcast_model *.save_checkpoint *.load_module_state_dict param_names "
        "FROZEN_PARAM_FRAGMENTS ~base_weight",
        harm=Harm.WRONG,
        symptom="With `base_weight_sharding`, `initialize()` and checkpoints give every rank the "
        "first rank's shard of each base weight.",
        releases=_EARLY_LORA,
    ),
    Fix(
        name="linear-init",
        function="linear.context.convert_after_loading",
        inside_deepspeed="linear.context_manager",
        targets="Init.__enter__ Init.__exit__ init_lora",
        harm=Harm.WRONG,
        symptom="`deepspeed.linear.Init` drops `nn.Linear`'s default bias, breaks transformers 5, "
        "and can leave its patches in place. It fails under ZeRO-3, on T5 and on GPT-2, passes a "
        "mixture's experts by, and freezes a new head.",
        releases=_LATER_LORA,
    ),
    Fix(
        name="linear-clients",
        function="linear.clients.connect_on_first_layer",
        inside_deepspeed=_LORA,
        targets="QuantizedLinear LoRAOptimizedLinear",
        harm=Harm.WRONG,
        symptom="What `save_pretrained()` writes of a LoRA model opens as the untuned model, and "
        "PEFT cannot merge into a quantized layer. Both now [keep the training](lora.md).",
        releases=_LATER_LORA,
    ),
    Fix(
        name="linear-export",
        function="linear.exports.add_functions",
        inside_deepspeed="linear linear.context_manager",
        targets="init_lora",
        harm=Harm.LACKS,
        symptom="`deepspeed.linear` cannot [merge its adapters, or exchange them with "
        "PEFT](lora.md#merging-and-peft).",
        releases=_LATER_LORA,
    ),
)
