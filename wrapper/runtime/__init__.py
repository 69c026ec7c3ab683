"""Applying a plan to one forward, and following the steps of one call."""
