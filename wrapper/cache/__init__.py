"""Step caches: skipping blocks whose result has hardly changed since an earlier step."""
