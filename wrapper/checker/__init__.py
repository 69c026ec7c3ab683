"""Trying a plan against the stock model, in one process."""
