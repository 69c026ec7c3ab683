"""What placing weights must get right on a card, and cannot get wrong on a CPU."""

import gc
from contextlib import contextmanager

import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance, noise
from tests.memory import placed
from tests.memory.placed import build, kind_of, only_weights_count
from tests.parity import TOLERANCE, result_of
from wrapper.memory.placement import placing_of

pytestmark = [pytest.mark.cards, pytest.mark.parametrize("layout", ["U2"])]


@pytest.mark.parametrize(("name", "model"), [("wan-two-experts", "transformer_2"), ("flux-controlnet", "transformer")])
def test_streamed_models_whose_blocks_differ_in_size(ranks, layout, name, model, folders):
    assert max(ranks.run(layout, _with_a_wide_lora, name, model, folders(name))) < TOLERANCE


@only_weights_count()
def _with_a_wide_lora(name, model, folder):
    from peft import LoraConfig

    pipes = placed.load(name, folder, "streamed"), build(name)
    for pipe in pipes:
        getattr(pipe, model).add_adapter(LoraConfig(r=16, target_modules=["to_q", "to_v"]))
        for key, weight in getattr(pipe, model).named_parameters():
            if "lora" in key:
                weight.data.copy_(0.1 * noise(*weight.shape))
    placed.lowered(pipes[0], "streamed")
    return distance(*(result_of(name, pipe) for pipe in pipes))


def test_a_limit_holds_only_within_the_calls_of_its_pipeline(ranks, layout, folders):
    for within, afterwards, later_limit in ranks.run(layout, _caps, folders("flux")):
        assert within < 0.1 and afterwards == 1 and later_limit > 1e9


def _caps(folder):
    def note(pipe, step, timestep, tensors):
        seen.append(torch.cuda.get_per_process_memory_fraction())
        return tensors

    seen = []
    result_of("flux", wrapper.load_pipeline(folder, memory_limit="50MB"), callback_on_step_end=note)
    later = wrapper.load_pipeline(folder, memory_limit="auto")
    return seen[0], torch.cuda.get_per_process_memory_fraction(), placing_of(later).limit


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "NCCL error: unhandled cuda error. Last error: Cuda failure 2 'out of memory'",
    ],
)
def test_each_librarys_shortage_steps_down_and_is_forgotten(ranks, layout, message, folders):
    for kinds in ranks.run(layout, _after_a_passing_shortage, folders("flux"), message, 6 if "NCCL" in message else 1):
        assert kinds[0] != "resident" and (len(kinds) == 1 or kinds[-1] == "resident")


@only_weights_count()
def _after_a_passing_shortage(folder, message, calls):
    pipe, errors, kinds = placed.load("flux", folder, "resident"), [RuntimeError(message)], []

    @wrapper.tokenwise
    def fail_once(*_):
        if errors:
            raise errors.pop()

    pipe.transformer.x_embedder.register_forward_hook(fail_once)
    for _ in range(calls):
        result_of("flux", pipe, num_inference_steps=1)
        kinds.append(kind_of(pipe))
    return kinds


@contextmanager
def card_with_room(size):
    from harness.card import driver

    gc.collect()
    torch.cuda.empty_cache()
    with driver.changed(size=torch.cuda.memory_allocated() + int(size)):
        yield


@pytest.mark.simulated
def test_a_model_that_was_streamed_is_restored_to_the_host(ranks, layout, folders):
    for devices, error in ranks.run(layout, _restored, folders("flux")):
        assert devices == {"cpu"} and error < TOLERANCE


@only_weights_count()
def _restored(folder):
    pipe = placed.load("flux", folder, "streamed")
    expected = result_of("flux", pipe)
    with card_with_room(0):
        wrapper.restore(pipe)
    devices = {weight.device.type for weight in pipe.transformer.parameters()}
    return devices, distance(result_of("flux", pipe.to(rank_process.world.device)), expected)
