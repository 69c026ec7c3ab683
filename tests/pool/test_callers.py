"""The pool in a script with no `__main__` guard, and in a Jupyter kernel."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from jupyter_client.manager import start_new_kernel

from harness import forks

SHAPES = str(Path(__file__).parents[2] / "examples/shapes")

# The script's own name hides the package's.
SCRIPT = """
import json, os, sys, time
import torch
import dit_wrapper
from dit_wrapper.errors import UsageError

def note_replica(pipe, step, timestep, tensors):
    time.sleep(0.3 * int(os.environ["RANK"]))
    with open("ranks", "a") as file:
        file.write(os.environ["RANK"])
    return tensors

def call(seed):
    size = dict(height=32, width=32, num_inference_steps=2, max_sequence_length=6, output_type="pt")
    return dict(prompt="a red circle", **size, generator=torch.Generator().manual_seed(seed))

pool = dit_wrapper.Pool(sys.argv[1], data_parallel_degree=2)
results = pool.map([{**call(seed), "callback_on_step_end": note_replica} for seed in range(6)])
is_ordered = all(result.images.equal(pool(**call(seed)).images) for seed, result in enumerate(results))
print(json.dumps([is_ordered, UsageError is dit_wrapper.UsageError]), flush=True)
pool.apply(lambda pipe: time.sleep(600))
"""


def test_a_plain_script_deals_calls_and_leaves_no_rank_after_kill_9(tmp_path):
    (tmp_path / "wrapper.py").write_text(SCRIPT)
    command = [sys.executable, "wrapper.py", SHAPES]
    with subprocess.Popen(
        command, cwd=tmp_path, env=os.environ | forks.COLD, stdout=subprocess.PIPE, text=True
    ) as script:
        try:
            is_ordered, has_the_same_objects = json.loads(script.stdout.readline())
            ranks = psutil.Process(script.pid).children()
        finally:
            script.kill()
    assert is_ordered and has_the_same_objects and len(ranks) == 2
    steps = (tmp_path / "ranks").read_text()
    assert steps.count("0") > steps.count("1") > 0  # The quicker replica has taken more.
    assert_all_end(ranks)


def assert_all_end(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


CELLS = (
    f"""
import time, torch, wrapper
def load():
    import diffusers
    return diffusers.FluxPipeline.from_pretrained({SHAPES!r})
def darken(pipe, step, timestep, tensors):
    return dict(latents=tensors["latents"] * scale)
pool = wrapper.Pool(load, ring_degree=2)
def draw(steps=2, **more):
    size = dict(height=32, width=32, num_inference_steps=steps, max_sequence_length=6)
    return pool("a red circle", **size, generator=torch.Generator().manual_seed(0), **more).images[0]
plain = draw()
""",
    "draw(1000, callback_on_step_end=lambda *given: time.sleep(0.1) or given[-1])",
    "scale = 0.5; assert draw() == plain != draw(callback_on_step_end=darken)",
)


def test_a_notebook_with_its_own_functions_and_an_interrupt(tmp_path):
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)

    def interrupt_at_the_bar(message):
        if "/1000" in str(message["content"].get("text", message["content"].get("data"))) and not interrupts:
            interrupts.append(manager.interrupt_kernel())

    try:
        interrupts = []
        replies = [client.execute_interactive(cell, timeout=200, output_hook=interrupt_at_the_bar) for cell in CELLS]
        ranks = forks.children_of(manager.provisioner.pid)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply["content"].get("ename") for reply in replies] == [None, "KeyboardInterrupt", None], replies
    assert len(ranks) == 2
    assert_all_end(ranks)


def test_both_names_give_the_same_objects():
    code = "import wrapper, dit_wrapper.errors as e, dit_wrapper as d; assert d is wrapper and e is wrapper.errors"
    subprocess.run([sys.executable, "-c", code], env=os.environ | forks.COLD, check=True)
