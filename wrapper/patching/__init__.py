"""Holds one released import path, `wrapper.patching.plan`."""
