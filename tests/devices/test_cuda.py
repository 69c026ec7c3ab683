"""The device layer's arm for CUDA."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import diffusers
import pytest
import torch

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance, noise
from harness.traffic import Traffic
from tests.parity import TOLERANCE, build, error_of, forward_arguments, on_device, result_of
from tests.tiny import CASES
from wrapper.attention import kernels
from wrapper.devices import current, transport, unusable
from wrapper.devices.out_of_memory import is_out_of_memory
from wrapper.memory import activations
from wrapper.plans.geometry import Demand, Geometry


@pytest.mark.simulated
@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(
    ("capability", "is_amd", "is_masked", "kernel"),
    [(9, False, False, "cudnn"), (10, False, False, "cudnn"), (8, False, False, "flash"), (12, False, False, "flash"),
     (9, True, False, "flash"), (9, False, True, "efficient")],
)  # fmt: skip
def test_each_card_gets_its_kernel_for_partial_attention(ranks, layout, capability, is_amd, is_masked, kernel):
    for operators, error in ranks.run(layout, _attend_in_halves, capability, is_amd, is_masked):
        assert f"_scaled_dot_product_{kernel}_attention" in operators and error < 2**-7


def _attend_in_halves(capability, is_amd, is_masked):
    from harness.card import driver

    query, key = (on_device(noise(2, tokens, 3, 8, seed=tokens)).bfloat16() for tokens in (5, 14))
    mask = on_device(torch.arange(7).expand(2, 1, 1, 7) != 3) if is_masked else None
    with driver.changed(capability=capability), patch.object(torch.version, "hip", is_amd or None), Traffic() as seen:
        output, _ = kernels.merge(*(kernels.attend_partly(query, half, half, mask, None) for half in key.chunk(2, 1)))
    heads_first = [tensor.transpose(1, 2).float() for tensor in (query, key, key)]
    whole = torch.nn.functional.scaled_dot_product_attention(
        *heads_first, mask.repeat(1, 1, 1, 2) if is_masked else None
    )
    return seen.operators, distance(output, whole.transpose(1, 2))


@pytest.mark.cards
@pytest.mark.parametrize("layout", ["U2"])
def test_a_call_from_a_thread_draws_from_the_ranks_own_card(ranks, layout):
    assert max(ranks.run(layout, _from_a_thread)) < TOLERANCE


def _from_a_thread():
    pipe, expected = wrapper.parallelize(build("flux")), result_of("flux", build("flux"), seed=None)
    device = rank_process.world.device

    def on_the_current_card(pipe, step, timestep, tensors):
        assert torch.empty(0, device=device.type).device == device
        return tensors

    arguments = CASES["flux"].call_arguments(pipe, seed=None, callback_on_step_end=on_the_current_card)
    torch.manual_seed(rank_process.world.rank)
    with ThreadPoolExecutor() as thread:
        return distance(thread.submit(pipe, **arguments).result()[0], expected)


@pytest.mark.cards
@pytest.mark.parametrize("layout", ["U2"])
def test_what_was_left_on_the_cpu_is_named(ranks, layout):
    for messages in ranks.run(layout, _left_on_the_cpu):
        assert all("is on cpu" in message and ".to(world.device)" in message for message in messages), messages


@torch.no_grad()
def _left_on_the_cpu():
    pipe = CASES["flux"].build()
    args, kwargs = forward_arguments("flux", pipe)
    wrapper.parallelize_vae(wrapper.parallelize(pipe))
    return [
        error_of(result_of, "flux", pipe),
        error_of(pipe.transformer, *args, **kwargs),
        error_of(pipe.vae.decode, noise(1, 4, 8, 8)),
    ]


@pytest.mark.simulated
@pytest.mark.parametrize("layout", ["U2"])
def test_the_vaes_estimate_counts_the_buffer_of_torchs_own_conv3d(ranks, layout):
    for with_cudnn, without, on_rocm in ranks.run(layout, _vae_estimates):
        assert without > 2 * with_cudnn and on_rocm == with_cudnn


def _vae_estimates():
    with torch.device("meta"):
        geometry = Geometry(None, diffusers.AutoencoderKLQwenImage().bfloat16())
    estimates = []
    for version, hip in (("2.13.0", None), ("2.9.0", None), ("2.9.0", "7.0")):
        activations._on_the_meta_device.cache_clear()
        with (
            patch.object(torch, "__version__", type(torch.__version__)(version)),
            patch.object(torch.version, "hip", hip),
        ):
            estimates.append(activations.of_vae(geometry, Demand(1024, 1024))[0])
    activations._on_the_meta_device.cache_clear()
    return estimates


@pytest.mark.simulated
def test_cards_that_the_driver_cannot_run_are_not_passed_over(ranks):
    assert "driver is too old" in ranks.run_uninitialised(1, _start_with, {"is_usable": False})[0]


@pytest.mark.simulated
def test_ranks_may_not_share_a_card(ranks):
    assert all(
        "2 ranks were started on only 1 GPUs" in text for text in ranks.run_uninitialised(2, _start_with, {"count": 1})
    )


def _start_with(settings):
    from harness.card import driver

    with driver.changed(**settings), patch.object(torch.cuda, "_initialized", False):
        return error_of(wrapper.initialize)


@pytest.mark.simulated
def test_ranks_may_each_see_one_card_of_their_own(ranks):
    assert ranks.run_uninitialised(2, _seeing_one_card) == [torch.device("cuda", 0)] * 2


def _seeing_one_card():
    """As under torchrun's --virtual-local-rank."""
    from harness.card import driver

    properties = torch.cuda.get_device_properties(0)
    properties.uuid = os.environ["RANK"]
    with driver.changed(count=1), patch.object(torch.cuda, "get_device_properties", return_value=properties):
        device = wrapper.initialize().device
        wrapper.shutdown()
    return device


@pytest.mark.parametrize(("kind", "maker"), [("xpu", "Intel's cards"), ("npu", "Ascend cards")])
def test_another_makers_accelerator_is_refused_by_name_unless_cards_are_hidden(monkeypatch, kind, maker):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: type("Device", (), {"type": kind}))
    assert current.claim_device().device.type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert maker in error_of(current.claim_device)


@pytest.mark.parametrize(
    ("vendor", "built_with", "has_node", "is_hidden", "expected"),
    [
        ("0x10de", "13.0", True, True, "2 NVIDIA GPUs, but CUDA_VISIBLE_DEVICES hides every card"),
        ("0x10de", None, True, False, "is not built with CUDA"),
        ("0x10de", "13.0", False, False, "--gpus all"),
        ("0x10de", "13.0", True, False, "the driver suits CUDA 13.0"),
        ("0x1002", "13.0", True, False, "is not built with ROCm"),
        ("0x8086", None, True, False, "2 Intel GPUs, but dit-wrapper runs only on"),
        ("0x1234", None, True, False, None),
    ],
)
def test_cards_that_torch_does_not_see_get_their_reason(
    monkeypatch, tmp_path, vendor, built_with, has_node, is_hidden, expected
):
    for slot in ("pci/a", "pci/b"):
        (tmp_path / slot).mkdir(parents=True)
        (tmp_path / slot / "vendor").write_text(f"{vendor}\n")
        (tmp_path / slot / "class").write_text("0x030000\n")
    (tmp_path / ("nvidiactl" if has_node else "other")).touch()
    monkeypatch.setattr(torch.version, "cuda", built_with)
    shown = nullcontext() if is_hidden else patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0,1")
    with shown, patch.multiple(unusable, _PCI_DEVICES=tmp_path / "pci", _NODES=tmp_path):
        reason = unusable.why_no_card()
    assert expected in reason if expected else reason == ""


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("Error while creating shared memory segment /dev/shm/nccl-x (size 9637888)", "--shm-size"),
        ("Cuda failure 217 'peer access is not supported between these two devices'", "NCCL_CUMEM_HOST_ENABLE=0"),
        ("Cuda failure 2 'out of memory'", "no room"),
        ("socketStartConnect: Connect failed: Connection refused", "NCCL_SOCKET_IFNAME"),
        ("", "NCCL_P2P_DISABLE=1"),
    ],
)
def test_the_advice_for_a_failed_transfer_follows_the_error(monkeypatch, error, remedy):
    advice = current.platform_of(torch.device("cuda", 0)).advice_for_transfers(error)
    assert remedy in advice and ("P2P" in advice) == (not error)
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    assert "P2P" not in transport.advice_for(error)


def test_other_errors_are_not_taken_for_running_out_of_memory():
    assert not any(map(is_out_of_memory, [ValueError("out of memory"), RuntimeError("CUDA error: illegal access")]))
