"""What the server's tests share."""

import io

import numpy as np

SIZE = ["--height", 80, "--width", 48, "--num_inference_steps", 3, "--max_sequence_length", 8, "--dtype", "float32"]
FOREVER = {"num_inference_steps": 5000}


def as_file(picture, kind="png"):
    picture.save(file := io.BytesIO(), kind)
    return f"picture.{kind}", file.getvalue(), f"image/{kind}"


def is_same(picture, other):
    """A level may round the other way."""
    first, second = (np.asarray(item).astype(int) for item in (picture, other))
    return first.shape == second.shape and np.abs(first - second).max() <= 1
