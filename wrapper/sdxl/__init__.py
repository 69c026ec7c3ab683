"""Patch parallelism for the UNets of SDXL and Stable Diffusion."""
