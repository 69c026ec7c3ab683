"""The one engine behind `generate`, `verify` and `serve`. None of its names is public."""
