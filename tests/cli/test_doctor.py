"""`dit-wrapper doctor`."""

import getpass
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.cli.test_commands import command
from wrapper.costs import Hardware, Link
from wrapper.degrees import Degrees
from wrapper.distributed.segments import Segment
from wrapper.doctor import machine, trials
from wrapper.doctor.findings import failure

PROGRAM = Path(sys.executable).with_name("dit-wrapper")


def test_it_passes_on_two_cards_and_tries_each_layout_and_placement(two_cards, tmp_path):
    done = subprocess.run([PROGRAM, "doctor"], env=os.environ | two_cards, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith("Everything passed.\n"), done.stdout + done.stderr
    for words in ("Versions: ", "RAM: ", "/dev/shm: ", "Devices: 2 x ", "Link between the ranks: ", " native, "):
        assert words in done.stdout
    for layout in ("Ulysses 2", "Ring 2", "CFG 2", "data 2"):
        assert len(re.findall(rf"\[ok\] {layout}, weights \w.*from the stock result", done.stdout)) == 3
    assert "Placement" not in done.stderr and str(Path(sys.prefix)) not in done.stdout


@pytest.mark.parametrize("fault", ["wrong", "error"])
def test_a_wrong_picture_or_an_error_is_a_failure(ranks, fault):
    for (finding,) in ranks.run_uninitialised(2, _first_trial_with, fault):
        assert finding.is_failure and "Please report it" in str(finding)


def _first_trial_with(fault):
    def reorder(_, tensor):
        if fault == "error":
            raise RuntimeError("It broke.")
        return tensor.roll(len(tensor) // 2, 0)

    first = next(trials._ways(Degrees(2)))
    with patch.object(Segment, "reorder", reorder), patch.object(trials, "_ways", return_value=[first]):
        return trials.try_layout(Degrees(2), None)


def test_slow_and_small_hardware_gets_its_remedies():
    hardware = Hardware(Link(1e-5, 1e9), (1e14, 1e14), (16e9, 16e9), 2e9)
    with (
        patch.multiple(machine, card_count=lambda: 4, usable_ram=lambda: 16e9),
        patch.object(machine.transport, "free_shared_memory", return_value=64e6),
    ):
        text = "\n".join(map(str, [*machine.of_the_host(4), *machine.of_the_hardware(hardware)]))
    assert text.count("[note]") == 4 and "--shm-size" in text and "8 or 16 lanes" in text


def test_the_report_has_no_private_name():
    user, host = getpass.getuser(), socket.gethostname()
    text = str(
        failure("Start", OSError(f"/home/{user}/my project/x.py on {host} at 10.1.2.3 by {user}: /dev/shm/nccl"))
    )
    assert ".../x.py on HOST at ADDRESS by USER: /dev/shm/nccl" in text


def test_a_flag_that_it_would_not_use_is_refused(monkeypatch):
    assert "takes no --model" in command("doctor", "--model", "x")[1]
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in command("doctor")[1]
