"""The functions of transformer_inference."""
