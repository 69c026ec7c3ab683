"""Attention over tokens that are divided among ranks."""
