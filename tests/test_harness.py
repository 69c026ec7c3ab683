"""The measures that the other tests rely on can fail."""

import re
from pathlib import Path

import torch

from harness.tensors import distance


def test_nan_is_never_close():
    good, bad = torch.ones(3), torch.tensor([1.0, torch.nan, 1.0])
    assert max(distance(good, good), distance(bad, good)) == max(distance(good, good), distance(good, bad)) == torch.inf


def test_the_benchmarks_stand_without_the_tests():
    root = Path(__file__).parents[1]
    files = [*root.glob("benchmarks/*.py"), *root.glob("harness/*.py")]
    assert files and not [file for file in files if re.search(r"^\s*(from|import) tests\b", file.read_text(), re.M)]
