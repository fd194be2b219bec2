"""The operations as Triton kernels on packed weights."""

from runtime.gpu.triton_kernels.kernels import TritonKernels

__all__ = ["TritonKernels"]
