"""FLUX.1, Chroma and FLUX.2."""
