"""Lets xfuser run on a machine with no GPU. With a GPU, xfuser is left as it is.

xfuser probes for an accelerator while it is imported and raises if it finds none. It also drops the Ulysses and Ring
subgroups there. Both decisions are made in `xfuser.envs`, so that module is corrected as soon as it has run.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any


class _EnvsLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: Any) -> None:
        import torch

        super().exec_module(module)
        if torch.cuda.is_available():
            return
        # The stock probes look at how torch was built, not at the machine.
        module._is_cuda = module._is_hip = module._is_mps = lambda: False
        module.get_device_version = lambda: None
        module.get_torch_distributed_backend = lambda: "gloo"
        module.PACKAGES_CHECKER.packages_info["has_long_ctx_attn"] = True


class _EnvsFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "xfuser.envs" else None
        if spec is not None and spec.origin is not None:
            spec.loader = _EnvsLoader(name, spec.origin)
        return spec


def install() -> None:
    """Arrange for the correction. Nothing is imported until someone imports xfuser."""
    sys.meta_path.insert(0, _EnvsFinder())
