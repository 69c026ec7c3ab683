"""Plans, and the patches that apply them to models and pipelines."""
