"""DeepSpeed's stochastic_transformer op, which here is the same as the transformer op.

Stock drops some barriers in this op for speed. Ours drops none, so it is just as exact.
"""

from . import transformer

create_transformer_layer_fp32 = create_transformer_layer_fp16 = transformer.create_transformer_layer
forward_fp32 = forward_fp16 = transformer.forward
backward_fp32 = backward_fp16 = transformer.backward
