"""What the server's tests share."""

import io
import json
from pathlib import Path

import numpy as np

SIZE = ["--height", 80, "--width", 48, "--num_inference_steps", 3, "--max_sequence_length", 8, "--dtype", "float32"]
FAULTS = Path(__file__).with_name("faults.py")
FOREVER = {"num_inference_steps": 5000}


def as_file(picture, kind="png", **saving):
    picture.save(file := io.BytesIO(), kind, **saving)
    return f"picture.{kind}", file.getvalue(), f"image/{kind}"


def is_same(picture, other):
    """A level may round the other way."""
    first, second = (np.asarray(item).astype(int) for item in (picture, other))
    return first.shape == second.shape and np.abs(first - second).max() <= 1


def without_paths(record, folder):
    """The record that a client gets, from the command's for files in `folder`."""
    return json.loads(json.dumps(record).replace(f"{folder}/", ""))
