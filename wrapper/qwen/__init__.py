"""Qwen-Image and Qwen-Image 2.1."""
