"""Python runs this as it starts. It installs the simulated cards if and when torch is imported."""

import importlib.machinery
import os
import sys


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from harness.card import driver

        driver.install()


class _TorchFinder:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


if "SIMULATED_CARDS" in os.environ:
    sys.meta_path.insert(0, _TorchFinder())
