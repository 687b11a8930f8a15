"""The implementations behind the transformer_inference and inference_core_ops ops."""
