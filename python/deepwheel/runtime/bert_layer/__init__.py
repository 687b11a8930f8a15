"""The BERT-style training layer. It uses torch's matmuls, with our kernels between them."""
