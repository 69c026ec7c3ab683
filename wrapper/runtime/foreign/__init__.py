"""Giving users' hooks and layers whole tensors, within a model that stays divided."""
