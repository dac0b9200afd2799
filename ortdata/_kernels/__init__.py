"""The custom-operator library: its C++ sources, its build, and the choice of what to load."""

from ortdata._kernels.library import Library, check_kernels, choose_library, cuda_headers

__all__ = ["Library", "check_kernels", "choose_library", "cuda_headers"]
