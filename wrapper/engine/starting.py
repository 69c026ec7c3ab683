"""Starting an engine, or working for one that is elsewhere. torch is imported only once that is asked for."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..pool import launch
from ..processes import import_quietly, is_rank
from .config import EngineConfig

if TYPE_CHECKING:
    from .engine import Engine


def is_follower(config: EngineConfig) -> bool:
    """The engine is in torchrun's first rank, or on the first node. Any other process only lends it ranks."""
    return os.environ["RANK"] != "0" if is_rank() else bool(config.nodes and config.nodes.node_rank)


def follow(config: EngineConfig, may_restart: Callable[[], bool] = lambda: False) -> bool:
    """Work until the engine ends. Returns whether it ended well, or raises its error."""
    if (nodes := config.nodes) is not None:
        return launch.follow(config.rank_count // nodes.nnodes or 1, nodes, may_restart)
    import_quietly("families", config.verbose)
    import_quietly("pool.worker", config.verbose).work()
    return True


def start_engine(config: EngineConfig, may_restart: bool = False) -> "Engine":
    """With no weights loaded yet. The ranks start first, so that their imports take the same seconds as ours."""
    from ..pool.dispatcher import Dispatcher
    from ..pool.ranks import JoinedRanks, StartedRanks

    count = config.rank_count or config.nnodes
    if is_rank():
        import_quietly("families", config.verbose)  # Two threads must not import diffusers at once.
    pool = Dispatcher(JoinedRanks if is_rank() else partial(StartedRanks, count, config.nodes), may_restart)
    try:
        return import_quietly("engine.engine", config.verbose).Engine(config, pool, count)
    except BaseException as error:
        pool.close(str(error), hurry=not isinstance(error, Exception))
        raise
