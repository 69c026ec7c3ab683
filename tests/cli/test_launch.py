"""The installed command, with ranks that it starts itself."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import PIL.Image
import psutil
import pytest

from harness import forks
from harness.ranks import free_port
from tests.cli.test_commands import assert_same, generate, saved  # noqa: F401

COMMAND = Path(sys.executable).with_name("dit-wrapper")


@pytest.fixture
def start():
    started = []

    def start_command(*words, variables=()):
        # With no interface named, as a user has it.
        environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        options = {
            "env": environment | dict(variables),
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "text": True,
            "start_new_session": True,
        }
        started.append(subprocess.Popen([COMMAND, *map(str, words)], **options))
        return started[-1]

    yield start_command
    for process in started:
        process.terminate()


def test_two_nodes_give_the_result_of_one_rank(ranks, saved, start, tmp_path):
    words = [*saved("flux"), "--prompt", "$$5 ${local_rank}", "--max_sequence_length", 20]
    meeting = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port(), "--ulysses_degree", 2]
    nodes = [start(*words, *meeting, "--node_rank", node, "--output_directory", tmp_path / "two") for node in (0, 1)]
    screens = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], screens
    assert_same(sorted(tmp_path.glob("two/0*")), generate(ranks, 1, tmp_path / "one", *words)[0])


@pytest.mark.parametrize(
    ("stop", "status", "expected"),
    [
        ("Ctrl-C", 130, "Finished results are kept"),
        pytest.param("SIGTERM", 143, "Finished results are kept", marks=pytest.mark.exhaustive),
        pytest.param("a killed rank", 1, "was ended by SIGKILL", marks=pytest.mark.exhaustive),
        ("a frozen rank", 1, "dit-wrapper: Rank 1 stopped answering"),
    ],
)
def test_stopping_ends_every_rank_and_keeps_what_is_finished(saved, start, stop, status, expected, tmp_path):
    process = start(*saved("flux"), "--prompt", *range(5000), "--ulysses_degree", 2, "--output_directory", tmp_path)
    while process.poll() is None and len(list(tmp_path.glob("0*"))) < 2:
        time.sleep(0.1)
    children = sorted(forks.children_of(process.pid), key=lambda child: child.pid)
    listening = [item for each in (process, *children) for item in psutil.Process(each.pid).net_connections()]
    assert {item.laddr.ip for item in listening if item.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    if stop == "a killed rank":
        children[-1].kill()
    elif stop == "a frozen rank":
        children[-1].suspend()
    else:
        os.killpg(process.pid, signal.SIGINT if stop == "Ctrl-C" else signal.SIGTERM)
    screen = process.communicate(timeout=25)[0]
    assert process.returncode == status and expected in screen and "Traceback" not in screen, screen
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert {PIL.Image.open(path).convert("RGB").size for path in tmp_path.glob("0*")} == {(48, 80)}
    timed = json.loads((tmp_path / "timings.json").read_text())["seconds"]
    assert timed.keys() == {path.stem for path in tmp_path.glob("0*")} and (tmp_path / "index.html").exists()


def test_killing_the_command_ends_ranks_that_are_still_importing(saved, start, tmp_path):
    process = start(
        *saved("flux"), "--prompt", "a", "--ulysses_degree", 2, "--output_directory", tmp_path, variables=forks.COLD
    )
    while len(children := psutil.Process(process.pid).children()) < 2:
        time.sleep(0.05)
    process.kill()
    process.communicate(timeout=5)  # The ranks hold its output open, and would still be importing.
    assert len(children) == 2 and not list(tmp_path.iterdir())


def test_an_error_on_every_rank_is_shown_once(saved, start, tmp_path):
    words = ["--prompt", "a", "--pipeline_arguments", '{"sigmas": 3}', "--ring_degree", 2]
    process = start(*saved("flux"), *words, "--output_directory", tmp_path)
    screen = process.communicate(timeout=200)[0]
    assert process.returncode == 1 and screen.count("Traceback") == screen.count("TypeError") == 1, screen
