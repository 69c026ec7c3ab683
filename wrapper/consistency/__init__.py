"""What the ranks compare, as listeners to a call.

Each rank runs the whole loop on a copy of its own, and forwards join the ranks' tokens. If the copies came to differ,
the result would be a blend of them. So what a call starts from is compared, then what its first step makes of that,
then whatever a callback changes, and at last the latents that it ends with.
"""
