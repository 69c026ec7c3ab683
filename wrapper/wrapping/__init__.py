"""Taking over the calls of pipelines and models, and giving them features."""
