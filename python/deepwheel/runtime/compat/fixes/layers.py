"""The fixes to injection and to the training layer."""

from .fix import Fix, Harm

FIXES = (
    Fix(
        name="injection",
        function="inference.inject_our_layers",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.__init__ InferenceEngine.destroy DeepSpeedTransformerInference "
        "replace_with_kernel_inject enable_cuda_graph",
        harm=Harm.STOPS,
        symptom="The layers that `init_inference()` injects break on transformers 5, and limit "
        "beam search and sequence length. It now injects [our layers](inference.md).",
    ),
    Fix(
        name="layer-cache",
        function="inference.follow_the_cache",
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
