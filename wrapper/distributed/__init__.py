"""Process groups, shard layouts and collectives. The four helpers below are the public part."""

from .helpers import all_reduce, all_to_all, chunk, gather

__all__ = ["all_reduce", "all_to_all", "chunk", "gather"]
