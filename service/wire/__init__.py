"""Tensors and documents as they travel: bytes in, arrays out, and back."""
