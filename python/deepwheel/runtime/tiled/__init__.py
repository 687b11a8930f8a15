"""Attention a tile of scores at a time: Evoformer's, and block-sparse."""
