"""A file for each further model, named after its module in diffusers. Each is imported when its model is met."""
