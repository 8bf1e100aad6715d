"""Pretrained autoencoders, between pixels and latents."""
