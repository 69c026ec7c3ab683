import atexit
import gc
import os
import signal
import sys
import tempfile

import pytest
import torch

from harness import card, forks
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


# The variables of a process that is to have cards: this machine's, or else simulated ones, or else none.
_REAL_CARDS = torch.cuda.device_count()
_VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(_REAL_CARDS))))
_IS_SIMULATED = not _REAL_CARDS and card.can_simulate()


def _with_cards(count):
    if _REAL_CARDS:
        return {"CUDA_VISIBLE_DEVICES": _VISIBLE, **forks.COLD}  # CUDA does not survive a fork.
    return card.environment(count=count) if _IS_SIMULATED else {}


def pytest_addoption(parser):
    parser.addoption("--cards", action="store_true", help="give the ranks of every test cards, and not only of some")
    parser.addoption("--exhaustive", action="store_true", help="run every pipeline in every layout")
    parser.addoption("--exchange", choices=EXCHANGES, help="attention's schedule, in place of each layout's own")


def pytest_configure():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a job in the background without it.
    forks.install("tests.preloaded")
    if _IS_SIMULATED:
        card.library()  # Its first build would count against a test's time.


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not _IS_SIMULATED:
        pytest.skip("It needs simulated cards, and so a CPU build of torch.")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--exhaustive"):
        items[:] = [item for item in items if item.get_closest_marker("exhaustive") is None]
    # Run the tests of one layout together, so that the ranks seldom have to form new groups.
    items.sort(key=lambda item: (getattr(item, "callspec", None) and item.callspec.params.get("layout")) or "")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would search all the libraries that the tests have imported.
    atexit.register(gc.unfreeze)


@pytest.fixture(scope="session", autouse=True)  # before any test has changed the variables
def cpu_ranks():
    ranks = Ranks(longest_job_seconds=240)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session", autouse=True)
def card_ranks():
    ranks = Ranks(_with_cards(8), longest_job_seconds=240)
    yield ranks
    ranks.close()


@pytest.fixture
def ranks(request):
    """Left to the link, tiny shapes would nearly always be packed. A test may set another schedule for itself."""
    has_cards = request.config.getoption("--cards") or any(map(request.node.get_closest_marker, ("cards", "simulated")))
    pool = request.getfixturevalue("card_ranks" if has_cards else "cpu_ranks")
    layout = getattr(request.node, "callspec", None) and request.node.callspec.params.get("layout")
    pool.exchange = request.config.getoption("--exchange") or ("overlapped" if layout in OVERLAPPED else "packed")
    pool.shares = None
    return pool


@pytest.fixture(scope="session")
def two_cards():
    """The variables for a program that starts two ranks itself. With only one real card, they run on the CPU."""
    return {} if _REAL_CARDS == 1 else _with_cards(2)


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The checkpoint of a tiny pipeline that is deep enough for every placement, by its case's name."""
    from tests.memory.placed import build

    root = tmp_path_factory.mktemp("placed")

    def folder_of(name):
        if not (root / name).exists():
            build(name).save_pretrained(root / name)
        return root / name

    return folder_of
