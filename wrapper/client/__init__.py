"""`wrapper.Pool`: a pipeline on several cards, for a notebook or an app."""
