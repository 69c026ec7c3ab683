"""The names that programs written against a release import."""

import importlib

import pytest

_PLAN_LANGUAGE = "LOCAL Attend Batched Blocks Gather Plan Residuals Split TwoCalls"
RELEASED = {
    "": f"{_PLAN_LANGUAGE} BlockPrune DBCache FirstBlockCache TaylorSeer Workload World cache_summary disable_cache "
    "disable_fp8_transfers enable_cache enable_fp8_transfers initialize load_pipeline parallelize parallelize_vae "
    "register_plan restore shard_weights shutdown",
    ".distributed": "all_reduce all_to_all chunk gather",
    ".sdxl.sdxl_xfuser": "parallelize_unet",
    **{
        f".{family}.{family}_xfuser": "parallelize_transformer"
        for family in ("cogvideox", "flux", "mochi", "qwen", "wan", "zimage")
    },
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_are_still_there(path):
    module = importlib.import_module(f"wrapper{path}")
    assert [name for name in RELEASED[path].split() if name not in module.__all__ or not hasattr(module, name)] == []
