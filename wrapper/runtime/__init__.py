"""Running models by their plans, and pipelines with their features."""
