"""The passes of the CUDA targets."""
