"""`dit-wrapper serve`. Nothing here needs torch."""

import asyncio
import os
import signal
import threading
from dataclasses import replace
from pathlib import Path

from ..engine.config import EngineConfig
from ..engine.request import Request
from ..engine.starting import follow, is_follower
from ..errors import UsageError
from ..processes import is_loopback, is_rank, stop_signals
from ..screen import say
from ..server.config import API_KEY_VARIABLE
from .options import Options


def run(options: Options) -> int:
    batch, server = options.batch, options.server
    if is_rank():
        raise UsageError("The server starts its own ranks, so that it outlives them. Run it without torchrun.")
    if batch.prompt or batch.dataset_path or options.each_input or len(batch.negative_prompt) > 1:
        raise UsageError("Each request brings its own prompt and inputs. Give at most one --negative_prompt.")
    api_key = os.environ.pop(API_KEY_VARIABLE, None)  # The ranks have no use for it.
    if is_follower(options.config):
        return _follow(options.config)
    try:
        from ..server.lifetime import serve
        from ..server.service import Service
    except ModuleNotFoundError as error:
        raise UsageError(f'The server needs {error.name}. Install it with: pip install ".[serve]"') from None
    server = replace(server, api_key=server.api_key or api_key)
    if not (server.api_key or server.no_api_key or is_loopback(server.host)):
        raise UsageError(
            f"Others can reach --host {server.host}. Give --api_key or set {API_KEY_VARIABLE}, or say --no_api_key."
        )
    flags = Request("", next(iter(batch.negative_prompt), None), 0, options.settings)
    service = Service(server, options.config, flags, batch.seed, batch.warmup_calls, options.notices)
    asyncio.run(serve(service, Path(batch.output_directory)))
    return 0


def _follow(config: EngineConfig) -> int:
    """Kubernetes and Slurm signal all nodes at once, and the first one still needs these ranks to drain."""
    is_stopping = threading.Event()

    def stop(*_: object) -> None:
        is_stopping.set()
        say("The ranks end when the first node has drained. A second signal ends them at once.")
        for number in stops:
            signal.signal(number, signal.SIG_DFL)

    stops = stop_signals()
    for number in stops:
        signal.signal(number, stop)
    say(f"Node {config.node_rank} works for the server on {config.master_addr}.")
    return 0 if follow(config, may_restart=lambda: not is_stopping.is_set()) or is_stopping.is_set() else 1
