"""Knowing running out of memory in each library's words. Nothing here needs torch."""

import re

# Only torch's allocator has a class for it. The driver and the libraries allocate for themselves.
_MESSAGES = re.compile(
    r"can't allocate memory"  # torch, on the host
    r"|(CUDA|HIP)( error|\]): out of memory"  # the driver, by way of torch or Triton
    r"|ALLOC(ATION)?_FAILED|when calling `(cu|hip)blasCreate"  # cuBLAS and cuDNN
    r"|(Cuda|HIP) failure (2 )?'out of memory'|Failed to CUDA calloc"  # NCCL
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and bool(_MESSAGES.search(str(error)))
