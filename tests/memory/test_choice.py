"""The choice of a placement, with no ranks and no weights."""

import itertools
import random
from unittest.mock import patch

import pytest
import torch

import wrapper
from benchmarks import work
from wrapper.memory import activations
from wrapper.memory.blocks import blocks_of
from wrapper.memory.choice import RESERVE, Machine, ModelSize, choose, least_peak, read_limit

MB, GB = 10**6, 10**9
BLOCKS, MODULATION = (680 * MB,) * 19 + (283 * MB,) * 38, (226 * MB,) * 19 + (57 * MB,) * 38
FLUX = {
    "transformer": ModelSize("expert", 23_800 * MB, BLOCKS, 126 * MB, MODULATION, GB // 2),
    "text_encoder": ModelSize("encoder", 9_527 * MB, (263 * MB,) + (386 * MB,) * 24, activations=50 * MB),
    "vae": ModelSize("other", 168 * MB, (68 * MB, 100 * MB), activations=3 * GB, divided_activations=3 * GB // 2),
}
PCIE = {"shard_ranks": 2, "link_bandwidth": 6e9, "host_bandwidth": 12e9}


@pytest.mark.parametrize(
    ("gigabytes", "link", "kind"),
    [
        (80, 6e9, "resident"),
        (32, 6e9, "in turn"),
        (24, 6e9, "modulation ahead"),
        (16, 6e9, "streamed"),
        (17, 2e11, "shards"),
    ],
)
def test_it_takes_the_fastest_that_fits(gigabytes, link, kind):
    placement = choose(FLUX, Machine(gigabytes * GB, **PCIE | {"link_bandwidth": link}))
    assert placement.kind == kind and not placement.divides_vae


def test_streamed_blocks_lie_evenly_among_those_that_are_kept():
    placement = choose(FLUX, Machine(16 * GB, **PCIE))
    streamed = set(range(57)) - placement.kept["transformer"]
    assert len(streamed) == placement.streamed_blocks > 10 and placement.modulates_ahead and 0 not in streamed
    arrived = list(
        itertools.accumulate((BLOCKS[index] - MODULATION[index]) * (index in streamed) for index in range(57))
    )
    assert all(abs(size - arrived[-1] * (index + 1) / 57) < 500 * MB for index, size in enumerate(arrived))
    assert 16 * GB - placement.peak < 680 * MB / (1 - RESERVE)


def test_the_vae_is_divided_only_if_it_would_not_fit():
    assert choose(FLUX, Machine(3 * GB, **PCIE)).divides_vae


def test_if_nothing_fits_it_says_what_would():
    with pytest.raises(wrapper.UsageError, match=r"needs about 1\.9 GB of each card.* the limit is 1\.5 GB"):
        choose(FLUX, Machine(1.5 * GB, **PCIE))


@pytest.mark.parametrize("seed", range(40))
def test_drawn_models_stay_within_the_limit_and_more_room_is_never_slower(seed):
    draw = random.Random(seed)

    def model(role):
        blocks, fixed = (draw.randint(1, 99) * MB,) * draw.randint(0, 30), draw.randint(0, 99) * MB
        return ModelSize(
            role, sum(blocks) + fixed, blocks, fixed, tuple(size // 3 for size in blocks), draw.randint(0, 500) * MB
        )

    roles = ["expert", *draw.choices(["expert", "companion", "encoder", "other"], k=draw.randint(0, 4))]
    models = {str(index): model(role) for index, role in enumerate(roles)}
    machine = Machine(0, draw.randint(1, 4), draw.choice([1e9, 1e11]), 1e10)
    limits = sorted(least_peak(models, machine) + 1 + draw.randint(0, 99) ** 2 * MB for _ in range(6))
    placements = [choose(models, machine._replace(limit=limit)) for limit in limits]
    assert all(placement.peak <= limit + 1 for placement, limit in zip(placements, limits, strict=True))
    seconds = [placement.step_seconds for placement in placements]
    assert seconds == sorted(seconds, reverse=True)


def test_a_limit_needs_its_unit():
    assert [read_limit(each) for each in ("auto", "20GB", " 1.5 gib", 10**9)] == [None, 20e9, 1.5 * 2**30, 10**9]
    for bad in ("20", 20, "-1GB", "lots", True, None, float("nan")):
        with pytest.raises(wrapper.UsageError, match="such as 20GB"):
            read_limit(bad)


@pytest.mark.parametrize("family", work.MODELS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_estimate_of_activations_bounds_the_real_models(family, dtype):
    with torch.device("meta"):
        model = torch.nn.Module.to(work.MODELS[family](**work.FEW_FULL_BLOCKS[family]), dtype)
    size = work.FULL_TOKENS[family]
    arguments, tokens = work.forward_arguments(family, model, **size), size["frames"] * size["rows"] * size["columns"]
    if family == "zimage":  # Its forward reads values, so one block stands for it.
        hidden, rope = model.x_pad_token.new_empty(1, tokens, 3840), torch.empty(1, tokens, 64, dtype=torch.cfloat)
        with patch.object(torch.amp, "autocast"):  # It turns autocast off for its tensors' device, which has none.
            peak = activations.peak_of(lambda: model.layers[0](hidden + 0, None, rope.to("meta"), hidden[:, 0, :256]))
    else:
        peak = activations.peak_of(lambda: model(**arguments))
    estimate = activations.of_blocks(blocks_of(model, "expert"), tokens + size["text"], dtype.itemsize)
    assert peak < estimate < 2 * peak
