"""The passes of the CUDA back ends."""
