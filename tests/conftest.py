import atexit
import gc
import multiprocessing
import os
import sys
import tempfile

import pytest

from harness.ranks import Ranks
from tests.layouts import OVERLAPPED
from wrapper.costs import EXCHANGES

pytest.register_assert_rewrite("tests.family")

_caches = tempfile.TemporaryDirectory()  # The user's own are neither read nor written.
os.environ.update(
    HF_HUB_CACHE=os.path.join(_caches.name, "hub"),
    XDG_CACHE_HOME=_caches.name,
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    HF_HUB_OFFLINE="1",
    GRADIO_ANALYTICS_ENABLED="False",
    GRADIO_TEMP_DIR=os.path.join(_caches.name, "gradio"),
    DIFFUSERS_VERBOSITY="error",
    TRANSFORMERS_VERBOSITY="error",
    LOG_LEVEL="error",  # xfuser's
)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the ranks on this machine's GPUs")
    parser.addoption("--exhaustive", action="store_true", help="run every pipeline in every layout")
    parser.addoption("--exchange", choices=EXCHANGES, help="attention's schedule, in place of each layout's own")


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if item.get_closest_marker("exhaustive") is None]
    # Run the tests of one layout together, so that the ranks seldom have to form new groups.
    items.sort(key=lambda item: (getattr(item, "callspec", None) and item.callspec.params.get("layout")) or "")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all the libraries that the tests have imported.
    atexit.register(gc.unfreeze)


@pytest.fixture(scope="session")
def pool(pytestconfig):
    # Forked ranks share one import of the libraries. CUDA does not survive a fork.
    multiprocessing.set_forkserver_preload(["tests.preloaded"])
    ranks = Ranks("spawn" if pytestconfig.getoption("--gpu") else "forkserver", longest_job_seconds=240)
    yield ranks
    ranks.close()


@pytest.fixture
def ranks(pool, request):
    """Left to the link, tiny shapes would nearly always be packed. A test may set another schedule for itself."""
    layout = getattr(request.node, "callspec", None) and request.node.callspec.params.get("layout")
    pool.exchange = request.config.getoption("--exchange") or ("overlapped" if layout in OVERLAPPED else "packed")
    pool.shares = None
    return pool
