"""The fixes to injection and to the training layer."""

from .fix import Fix

FIXES = (
    Fix(
        name="injection",
        function="inference.inject_our_layers",
        inside_deepspeed="inference.engine",
        targets="InferenceEngine.__init__ InferenceEngine.destroy DeepSpeedTransformerInference "
        "replace_with_kernel_inject enable_cuda_graph",
    ),
    Fix(
        name="layer-cache",
        function="inference.follow_the_cache",
        inside_deepspeed="model_implementations.transformers.ds_transformer",
        targets="DeepSpeedTransformerInference.forward DeepSpeedSelfAttention layer_past "
        "~compute_attention",
    ),
    Fix(
        name="training-layer",
        function="bert_layer.take_any_length",
        inside_deepspeed="ops.transformer.transformer",
        targets="DeepSpeedTransformerLayer.forward DeepSpeedTransformerFunction attn_qkvw grads "
        "layer_norm_eps normalize_invertible gelu_checkpoint attn_dropout_checkpoint return_tuple",
    ),
)
