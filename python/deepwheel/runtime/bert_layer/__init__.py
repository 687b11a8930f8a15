"""The BERT-style training layer: torch's products, with our kernels between them."""
