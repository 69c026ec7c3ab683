"""CFG parallelism: deciding, for each forward, what this rank does.

Where a pipeline is known to make a guided step, each half of the ranks takes one branch. In every other case, such as
an unguided step, a direct call or someone's own loop, both halves join the sequence split, and no rank is idle.
"""
