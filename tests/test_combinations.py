"""Features work together: seeded draws, each against one process, and a long run on one pipeline."""

import ctypes
import random
import re
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

import wrapper
from harness.ranks import once
from harness.tensors import randomise_zeros
from tests.cache.test_layouts import CACHES
from tests.layouts import LAYOUTS
from tests.memory.test_sharding import UNGUIDED
from tests.parity import TOLERANCE, assert_exact, build, call, compare, insisting_on, outcome
from tests.runtime.test_lifetimes import collector_off, count_tensors
from wrapper.attention.schedule import choose_schedule

NAMES = ["flux", "flux-controlnet", "chroma", "flux2-klein", "qwen", "wan", "wan-vace", "zimage", "cogvideox", "sdxl"]


def draw(seed):
    """A pipeline's name, the steps to take in this order, and a call."""
    chance = random.Random(seed)
    name = chance.choice(NAMES)
    cache = chance.choice([None, *CACHES]) if name != "sdxl" else None
    options = ["lora", "shard_weights"] + ["parallelize_vae"] * (name != "cogvideox")
    steps = ["parallelize", *(option for option in options if chance.random() < 0.6), *([cache] if cache else [])]
    chance.shuffle(steps)
    rows = chance.randint(3, 7) + 5 * (name == "sdxl")  # A UNet with too few for its bands runs whole.
    changes = {"grid": (rows, chance.randint(2, 5)), "num_inference_steps": 4, "output_type": "pt"}
    if chance.random() < 0.4:
        changes |= UNGUIDED.get(name.partition("-")[0], {"guidance_scale": 1.0})
    return name, steps, changes


def _take(step, pipe):
    if step == "lora":
        torch.manual_seed(0)
        model = pipe.unet if hasattr(pipe, "unet") else pipe.transformer
        model.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"]))
        for name, module in model.named_modules():
            if name.endswith("lora_B"):
                randomise_zeros(module)
    elif step in CACHES:
        cache = CACHES[step]
        wrapper.enable_cache(pipe, type(cache)(**vars(cache) | ({"threshold": 0.4} if step != "taylor" else {})))
    else:
        getattr(wrapper, step)(pipe)


def _call_after(name, steps, changes):
    pipe = build(name)
    for step in steps:
        _take(step, pipe)
    return call(name, pipe, **changes)


def _combination(seed):
    name, steps, changes = draw(seed)
    alone = once(_call_after)(name, [step for step in steps if step == "lora" or step in CACHES], changes)
    return outcome(_call_after(name, steps, changes), alone)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("index", [0, 1, 2, *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(3, 25))])
def test_a_drawn_combination_equals_one_process(ranks, layout, index):
    seed = f"{layout}/{index}"
    outcomes = ranks.run(layout, _combination, seed)
    assert max(item.distance for item in outcomes) < TOLERANCE, draw(seed)
    assert min(item.work for item in outcomes) < 1, draw(seed)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["C2xU2"])
def test_soak_200_mixed_calls_stay_exact_with_flat_memory_and_the_collector_off(ranks, layout):
    for outcomes, tensors, megabytes in ranks.run(layout, _soak):
        assert_exact([outcomes])
        assert tensors[1] == tensors[0] and megabytes[1] < megabytes[0] + 10, megabytes


@collector_off()
def _soak():
    chance, outcomes, tensors, megabytes = random.Random(0), [], [], []
    stock, pipe = build("wan"), wrapper.parallelize_vae(wrapper.parallelize(build("wan")))
    for index in range(1, 201):
        changes = {"grid": (chance.randint(1, 6), chance.randint(1, 4)), "num_frames": chance.choice([1, 5])}
        changes |= {"prompt": "a cat"[: chance.randint(1, 5)], "guidance_scale": chance.choice([1.0, 4.0])}
        with insisting_on(chance.choice(["packed", "overlapped"])):
            outcomes.append(compare("wan", stock, pipe, **changes, output_type="pt"))
        if index in (100, 200):  # The second hundred repeats the first, whose sizes the kernels' caches have seen.
            chance.seed(0)
            choose_schedule.cache_clear()  # It is bounded, but still filling up with empty tensors.
            tensors.append(count_tensors())
            ctypes.CDLL(None).malloc_trim(0)  # Memory that is free, but that glibc keeps, is no leak.
            megabytes.append(int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024)
    return outcomes, tensors, megabytes
