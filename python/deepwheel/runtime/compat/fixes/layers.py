"""The fixes to injection and to the training layer."""

from .fix import ENGINE, Fix, Harm

FIXES = (
    Fix(
        name="injection",
        function="inference.engine.inject_our_layers",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.__init__ InferenceEngine.destroy DeepSpeedTransformerInference "
        "InferenceEngine._apply_injection_policy InferenceEngine.remove_mask_prepare_for_bloom "
        "replace_with_kernel_inject enable_cuda_graph",
        harm=Harm.STOPS,
        symptom="The layers that `init_inference()` injects break on transformers 5, and limit "
        "beam search and sequence length. It now injects [our layers](inference.md).",
    ),
    Fix(
        name="inference-options",
        function="inference.options.heed_every_option",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.__init__ InferenceEngine._convert_to_dtype "
        "~save_mp_checkpoint_path ~training_mp_size ~checkpoint_config",
        harm=Harm.WRONG,
        symptom="`init_inference()` rounds RoPE's frequencies to 16 bits, which spoils long "
        "prompts. It ignores `checkpoint` without injection, and several other options always. "
        "Each now [works or is refused](inference-options.md).",
    ),
    Fix(
        name="rope-frequencies",
        function="parts.frequencies.keep_in_float32",
        inside_deepspeed=ENGINE,
        targets="DeepSpeedEngine._configure_distributed_model",
        harm=Harm.WRONG,
        symptom="Training in fp16 or bf16 rounds RoPE's frequencies to 16 bits. The model then "
        "learns on other positions than it has once it is loaded again.",
        releases="<0.19.2",
    ),
    Fix(
        name="engine-as-model",
        function="inference.engine.pass_for_the_model",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.forward",
        harm=Harm.STOPS,
        symptom="An inference engine lacks its model's attributes, so a `pipeline` of transformers "
        "cannot use it.",
    ),
    Fix(
        name="weight-quantization",
        function="inference.quantization.reach_every_match",
        inside_deepspeed="inference.quantization.quantization",
        targets="_init_group_wise_weight_quantization",
        harm=Harm.WRONG,
        symptom="`weight_quantization` passes over injected layers, and GPT-2's, and says nothing.",
    ),
    Fix(
        name="hybrid-engine",
        function="inference.hybrid.generate_with_our_layers",
        inside_deepspeed="runtime.hybrid_engine",
        targets="DeepSpeedHybridEngine.populate_all_inference_policies "
        "DeepSpeedHybridEngine.create_inference_module DeepSpeedHybridEngine.generate "
        "inference_policies gather_all_layers Z3_enabled inference_tp_size",
        harm=Harm.STOPS,
        symptom="The hybrid engine generates with DeepSpeed's own inference layers, which break "
        "on transformers 5. It now uses [ours](inference-options.md#the-hybrid-engine).",
    ),
    Fix(
        name="layer-cache",
        function="inference.own_layers.follow_the_cache",
        inside_deepspeed="model_implementations.transformers.ds_transformer",
        targets="DeepSpeedTransformerInference.forward DeepSpeedSelfAttention layer_past "
        "~compute_attention",
        harm=Harm.WRONG,
        symptom="DeepSpeed's own inference layers use the KV cache from their last call, "
        "whichever cache the caller passes.",
    ),
    Fix(
        name="training-layer",
        function="bert_layer.take_any_length",
        inside_deepspeed="ops.transformer.transformer",
        targets="DeepSpeedTransformerLayer.forward DeepSpeedTransformerFunction attn_qkvw grads "
        "layer_norm_eps normalize_invertible gelu_checkpoint attn_dropout_checkpoint return_tuple",
        harm=Harm.STOPS,
        symptom="[`DeepSpeedTransformerLayer`](ops.md#the-training-layer) needs a mask, and pads "
        "to a multiple of 16 tokens, which works for only one mask shape. It hides its "
        "activations from autograd, so they serve one backward pass and cannot be checkpointed.",
    ),
)
