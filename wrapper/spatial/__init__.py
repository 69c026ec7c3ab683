"""Convolutional models on bands of rows: what a parallel VAE and a parallel UNet share."""
