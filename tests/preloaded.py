"""What ranks have imported before they are forked."""

import gc
import importlib

import wrapper  # noqa: F401  Before xfuser, which it lets run with no GPU.
from tests.ranks import untraced

with untraced():
    for name in ("xfuser", "peft", "torch.distributed.fsdp", "torch._dynamo.testing", "tests.tiny"):
        importlib.import_module(name)
gc.freeze()  # Collections would copy every page that the ranks share.
