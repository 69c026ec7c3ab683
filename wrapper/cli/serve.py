"""`dit-wrapper serve`. Nothing here needs torch."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from functools import partial
from typing import Any

from ..errors import UsageError
from ..pool.launch import Nodes, follow
from ..processes import import_quietly
from . import launch
from .flags import API_KEY_VARIABLE
from .screen import say

_TORCHRUNS_PORT = 29500


def run(options: Namespace) -> int:
    if launch.is_rank():
        raise UsageError("The server starts its own ranks, so that it outlives them. Run it without torchrun.")
    if options.prompt or options.dataset_path or options.each_input or len(options.negative_prompt or ()) > 1:
        raise UsageError("Each request brings its own prompt and inputs. Give at most one --negative_prompt.")
    nodes = _nodes(options)
    if nodes is not None and nodes.node_rank > 0:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        say(f"Node {nodes.node_rank} works for the server on {nodes.master_addr}.")
        follow(_ranks_here(options), nodes)
        return 0
    try:
        from ..server.app import is_loopback
        from ..server.lifetime import serve
    except ModuleNotFoundError as error:
        raise UsageError(f'The server needs {error.name}. Install it with: pip install "dit-wrapper[serve]"') from None
    # The ranks have no use for the key.
    api_key, options.api_key = options.api_key or os.environ.pop(API_KEY_VARIABLE, None), None
    if not (api_key or options.no_api_key or is_loopback(options.host)):
        raise UsageError(
            f"Others can reach --host {options.host}. Give --api_key or set {API_KEY_VARIABLE}, or say --no_api_key."
        )
    asyncio.run(serve(options, api_key, partial(_start_engine, options, nodes)))
    return 0


def _nodes(options: Namespace) -> Nodes | None:
    if options.nnodes == 1:
        return None
    if options.node_rank is None or not options.master_addr:
        raise UsageError("With --nnodes, give each node its --node_rank, and the first one's address as --master_addr.")
    return Nodes(options.nnodes, options.node_rank, options.master_addr, options.master_port or _TORCHRUNS_PORT)


def _ranks_here(options: Namespace) -> int:
    import torch

    return options.nproc_per_node or torch.cuda.device_count() or 1


def _start_engine(options: Namespace, nodes: Nodes | None) -> Any:
    module = import_quietly("server.engine", options.verbose)
    return module.Engine(options, _ranks_here(options) * options.nnodes, nodes)
