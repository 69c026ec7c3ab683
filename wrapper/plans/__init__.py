"""Plans: the language in which a model is described, and which plan a model gets."""
