"""All that differs by device. No other part of the package names CUDA or NCCL."""
