"""Ranks that a plain process starts, feeds and restarts."""
