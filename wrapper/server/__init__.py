"""OpenAI's API for images and videos, over a pool of ranks. Its functions are not public."""
