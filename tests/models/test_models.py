"""Each file in `wrapper/models`: by the checker, and on real ranks."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import diffusers
import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.layouts import LAYOUTS, some_of
from tests.parity import TOLERANCE, assert_exact, build, error_of, on_device, parity, result_of
from tests.tiny import models
from tests.tiny.forwards import FORWARDS
from wrapper.models.refused import REASONS
from wrapper.plans.registry import _plans

FILES = {path.stem for path in (Path(wrapper.__file__).parent / "models").glob("*.py")} - {"__init__", "refused"}


def test_every_file_has_a_case_and_a_row_in_the_docs():
    assert models.CASES.keys() | FORWARDS.keys() == FILES
    page = (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert all(f"models/{name}.py" in page for name in FILES) and all(name in page for name in REASONS)


def test_every_plan_can_be_pickled_with_its_pipeline():
    for name in FILES:
        importlib.import_module(f"wrapper.models.{name}")
    for plan in _plans.values():
        assert pickle.loads(pickle.dumps(plan)).inputs.keys() == plan.inputs.keys()


@pytest.mark.parametrize("name", models.CASES)
def test_the_checker_passes_the_pipeline(name):
    case = models.CASES[name]
    pipe = case.build()
    assert "of stock on 2, 3, 4 and 5 ranks" in wrapper.check_plan(pipe, **case.call_arguments(pipe))


@pytest.mark.parametrize("name", FORWARDS)
def test_the_checker_passes_the_model(name):
    forward = FORWARDS[name]
    assert "of stock on 2, 3, 4 and 5 ranks" in wrapper.check_plan(forward.build(), **forward.arguments)


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "C2xU2"))
@pytest.mark.parametrize("name", models.CASES)
def test_pipelines(ranks, layout, name):
    results = ranks.run(layout, parity, name)
    assert_exact(results, layout, slack=1.7)  # Text refiners stay whole, and here they are a large part.
    assert results[0][0].passes == 0.5 or "C2" not in layout or name in BATCHED


BATCHED = {"sd3", "bria", "cogview3plus", "auraflow", "pixart", "ernie_image"}


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U3"))
def test_models_alone(ranks, layout):
    for distances in ranks.run(layout, _alone):
        assert max(distances.values()) < TOLERANCE, distances


@torch.no_grad()
def _alone():
    distances = {}
    for name, forward in FORWARDS.items():
        model, arguments = forward.build().to(rank_process.world.device), on_device(forward.arguments)
        expected = model(**arguments)
        distances[name] = distance(wrapper.parallelize_model(model)(**arguments), expected)
    return distances


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("name", some_of(sorted(models.CASES.keys() - {"ernie_image"}), "sd3", "hunyuan_video"))
def test_caches_skip_as_on_one_rank(ranks, layout, name):
    """SD3's last block returns no text, and HunyuanVideo's blocks take `*args`."""
    for error, skipped in ranks.run(layout, _cached, name):
        assert error < TOLERANCE and skipped > 0


def _cached(name):
    pipes, errors = (build(name), wrapper.parallelize(build(name))), []
    for cache in (wrapper.FirstBlockCache(threshold=10), wrapper.BlockPrune(threshold=10, warmup_steps=1)):
        errors.append(distance(*(result_of(name, wrapper.enable_cache(pipe, cache)) for pipe in pipes)))
    return max(errors), wrapper.cache_summary(pipes[1])[0].skipped_blocks


@pytest.mark.parametrize("name", REASONS)
def test_a_model_that_cannot_be_exact_is_refused_with_the_reason(name):
    model = object.__new__(getattr(diffusers, name))
    assert f"{name} cannot be divided exactly: {REASONS[name]}" in error_of(wrapper.parallelize_model, model)


def test_cogview4_refuses_a_mask():
    pipe = models.CASES["cogview4"].build()
    mask = {"attention_mask": torch.ones(1, 7)}
    pipe.transformer.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | mask), with_kwargs=True)
    arguments = models.CASES["cogview4"].call_arguments(pipe)
    assert "Leave out attention_mask" in error_of(wrapper.check_plan, pipe, **arguments)


@pytest.mark.exhaustive
def test_a_file_is_imported_only_when_its_model_is_met():
    code = "import sys, wrapper; wrapper.parallelize; print([m for m in sys.modules if 'wrapper.models.' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "['wrapper.models.refused']"
