"""Every pipeline of the four families gives the stock result, or is refused by name."""

import re
from pathlib import Path

import diffusers
import pytest

import wrapper
from tests.layouts import LAYOUTS, some_of
from tests.parity import assert_exact, error_of, parity
from tests.tiny import CASES, FAMILIES, more, unets

INSTALLED = {name for name in dir(diffusers) if re.fullmatch(r"(Flux|Chroma|QwenImage|Wan|ZImage)\w*Pipeline", name)}
INSTALLED -= {name for name in INSTALLED if "Modular" in name}  # These run any blocks, and have tests of their own.
REFUSED = {"FluxPriorReduxPipeline": "has no transformer"}
# Each family has a module of its own for its plain pipeline, and the UNets have one for all of theirs.
VARIANTS = sorted(CASES.keys() - {*FAMILIES, "cogvideox", "mochi", *unets.CASES, *more.CASES, *more.VARIANTS})
TESTED = {
    next(base.__name__ for base in case.pipeline_class.__mro__ if base.__name__ in INSTALLED)
    for family in FAMILIES.values()
    for case in family.CASES.values()
}


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "R2", "C2xU2"))
@pytest.mark.parametrize("name", VARIANTS)
def test_parity(ranks, layout, name):
    # Qwen-Image 2.1's prefix stays whole, and here it is half as long as the image.
    assert_exact(ranks.run(layout, parity, name), layout, slack=1.9 if name.startswith("qwen21") else 1.25)


@pytest.mark.parametrize("layout", some_of(LAYOUTS, "U3"))
@pytest.mark.parametrize("name", VARIANTS)
def test_parity_with_fewer_tokens_than_ranks_and_odd_heads(ranks, layout, name):
    calls = [{"grid": (1, 1)}] if not name.startswith(("qwen21", "ltx")) else [{"height": 32, "width": 32}]
    calls = [{}] if name == "cogvideox-i2v" else calls  # Its learned positions fit one size.
    assert_exact(ranks.run(layout, parity, name, calls, heads=5))


def test_every_installed_pipeline_is_tested_or_refused():
    assert TESTED | REFUSED.keys() == INSTALLED
    assert not TESTED & REFUSED.keys()


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_refusal_names_the_pipeline_and_the_reason(name):
    message = error_of(wrapper.parallelize, object.__new__(getattr(diffusers, name)))
    assert name in message and REFUSED[name] in message


def test_the_readme_lists_exactly_the_tested_pipelines():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    table = readme.partition("## What is supported")[2].partition("\n## ")[0]
    listed = set()
    for prefix, variants in re.findall(r"^\| `(\w+)\*Pipeline` \|([^|]*)\|", table, re.MULTILINE):
        listed |= {f"{prefix}{variant}Pipeline" for variant in re.findall(r"`(\w+)`", variants)}
        listed |= {f"{prefix}Pipeline"} if "plain" in variants else set()
    assert listed == TESTED
