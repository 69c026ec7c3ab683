"""What one block sends, when it sends it, and which kernel it uses."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from diffusers import attention_backend

import wrapper
from harness.tensors import distance
from harness.traffic import TRANSFER, Traffic
from tests.parity import TOLERANCE, build, call, error_of, insisting_on, result_of
from tests.tiny.qwen import embeddings
from wrapper import reports
from wrapper.attention import kernels
from wrapper.attention.schedule import choose_schedule
from wrapper.costs import Link
from wrapper.distributed.collectives import Transfer

BLOCKS = {"flux": "transformer_blocks", "qwen": "transformer_blocks", "wan": "blocks", "zimage": "layers"}


@torch.no_grad()
def _last_block(name, fp8=False, **changes):
    """The bytes of each transfer of one block, and its operators, with "wait" wherever it waits for a transfer."""
    pipe, traffic = wrapper.parallelize(build(name)), Traffic()
    if fp8:
        wrapper.enable_fp8_transfers(pipe)

    def noting_wait(transfer):
        if transfer.work is not None:
            traffic.operators.append("wait")
        return wait(transfer)

    @wrapper.tokenwise
    def start(*_):
        traffic.__init__()
        watching.enter_context(traffic)
        watching.enter_context(patch.object(Transfer, "wait", noting_wait))

    wait, watching, block = Transfer.wait, ExitStack(), getattr(pipe.transformer, BLOCKS[name])[-1]
    block.register_forward_pre_hook(start)
    block.register_forward_hook(wrapper.tokenwise(lambda *_: watching.close()))
    result_of(name, pipe, grid=(4, 4), num_inference_steps=1, **changes)
    return traffic.sent, traffic.operators


# Tokens on each of two ranks, and the bytes that a mask adds.
SIZES = [
    ("flux", {"max_sequence_length": 8}, (8 + 16) // 2, []),
    ("qwen", embeddings([8], [8]), (8 + 16) // 2, []),
    ("qwen", embeddings([8, 8], [8, 3]), 2 * (8 + 16) // 2, [2 * 12]),
    ("wan", {}, 3 * 16 // 2, []),  # Cross-attention adds nothing.
    ("zimage", {}, 2 * (32 + 64) // 2, []),  # Nor does its mask.
]


@pytest.mark.parametrize("layout", ["U2", "R2"])
@pytest.mark.parametrize(("name", "changes", "tokens", "mask_bytes"), SIZES)
def test_a_packed_block_makes_the_fewest_transfers(ranks, layout, name, changes, tokens, mask_bytes):
    ranks.exchange, shard = "packed", tokens * 32 * 4
    expected = [3 * shard // 2, shard // 2] if layout == "U2" else [2 * shard]  # half of qkv and the output; or all kv
    for sent, _ in ranks.run(layout, _last_block, name, **changes):
        assert sent == mask_bytes + expected


@pytest.mark.parametrize("layout", ["U2", "R2"])
@pytest.mark.parametrize(("name", "changes", "tokens", "mask_bytes"), SIZES)
def test_an_overlapped_block_sends_the_same_bytes_in_pieces(ranks, layout, name, changes, tokens, mask_bytes):
    ranks.exchange = "overlapped"
    for sent, _ in ranks.run(layout, _last_block, name, **changes):
        assert sum(sent) == sum(mask_bytes) + 2 * tokens * 32 * 4 and len(sent) == len(mask_bytes) + 8


# Sends, projections, waits and attention kernels. Values leave before queries and keys are projected.
ORDERS = {
    # A rank attends with its own queries while its partner's arrive, sends the first output before the second round,
    # and ends with its own while the last one returns.
    "U2": ("psspp", "ssss" + "wwawas" + "wwwasa" + "ww"),
    # Each round's keys leave before it attends to them, and nothing is waited for until all of its own are done.
    "R2": ("psssspp", "sa" * 4 + "wwa" * 4),
}


@pytest.mark.parametrize("layout", ORDERS)
@pytest.mark.parametrize("name", BLOCKS)
def test_transfers_overlap_with_projections_and_with_attention(ranks, layout, name):
    ranks.exchange = "overlapped"
    letters = {TRANSFER: "s", "addmm": "p", "mm": "p", "wait": "w"}
    for _, operators in ranks.run(layout, _last_block, name):
        order = "".join("a" if "scaled_dot_product" in item else letters.get(item, "") for item in operators)
        assert all(part in order for part in ORDERS[layout]), order


@pytest.mark.parametrize("layout", ["U2"])
def test_fp8_sends_bytes_and_scales_but_whole_keys(ranks, layout):
    rows = 24  # tokens x heads for the other rank, in each of two rounds
    for sent, _ in ranks.run(layout, _last_block, "wan", fp8=True):
        assert sorted(sent) == [rows * (8 + 4)] * 6 + [rows * 8 * 4] * 2


@pytest.mark.parametrize("layout", ["U2xR2"])
def test_fp8_is_an_approximation_that_can_be_turned_off(ranks, layout):
    for refusal, without_keys, with_keys, exact in ranks.run(layout, _fp8_on_and_off):
        assert "wrapper.parallelize(pipe) first" in refusal
        assert exact < TOLERANCE < min(without_keys, with_keys) and without_keys != with_keys
        assert max(without_keys, with_keys) < 2**-4


def _fp8_on_and_off():
    pipe = build("flux")
    stock, refusal = call("flux", pipe)[0], error_of(wrapper.enable_fp8_transfers, pipe)
    wrapper.parallelize(pipe)
    steps = [
        wrapper.enable_fp8_transfers,
        lambda pipe: wrapper.enable_fp8_transfers(pipe, keys=True),
        wrapper.disable_fp8_transfers,
    ]
    return refusal, *(distance(call("flux", step(pipe))[0], stock) for step in steps)


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("how", ["before", "after", "context"])
def test_the_users_backend_is_the_local_kernel_unless_it_would_lose_a_mask(ranks, layout, how):
    for plain, masked in ranks.run(layout, _backends, how):
        assert plain == ({"_native_flash"}, 0, True)
        assert masked == ({"native"}, 1, True)


@pytest.mark.parametrize("layout", ["R2"])
def test_a_slow_link_does_not_swap_the_users_backend(ranks, layout):
    for native, own, wrapped in ranks.run(layout, _on_a_slow_link):
        assert (native, own) == (set(), {"_native_flash"}) and wrapped < TOLERANCE


def _on_a_slow_link():
    pipe, used = wrapper.parallelize(build("flux")), []
    for backend in ("native", "_native_flash"):
        pipe.transformer.set_attention_backend(backend)
        choose_schedule.cache_clear()
        with (
            insisting_on(None),
            patch.object(Link, "best_exchange", return_value="overlapped"),
            patch.object(kernels, "dispatch_attention_fn", wraps=kernels.dispatch_attention_fn) as dispatch,
        ):
            actual = result_of("flux", pipe)
        used.append({kernels.resolve(item.kwargs["backend"]) for item in dispatch.call_args_list})
    pipe.transformer.set_attention_backend("native")
    choose_schedule.cache_clear()
    return *used, distance(actual, result_of("flux", build("flux")))


def _backends(how):
    reports._log_once.cache_clear()
    pipe = build("qwen")
    prompts = [embeddings([8], [8]), embeddings([8, 3], [2, 8])]
    expected = [call("qwen", pipe, **arguments)[0] for arguments in prompts]
    if how == "before":
        pipe.transformer.set_attention_backend("_native_flash")
    wrapper.parallelize(pipe)
    if how == "after":
        pipe.transformer.set_attention_backend("_native_flash")
    results = []
    for arguments, stock in zip(prompts, expected, strict=True):
        with (
            attention_backend("_native_flash" if how == "context" else "native"),
            patch.object(kernels, "dispatch_attention_fn", wraps=kernels.dispatch_attention_fn) as dispatch,
            patch.object(reports, "_logger") as logger,
        ):
            actual, _ = call("qwen", pipe, **arguments)
            backends = {kernels.resolve(item.kwargs["backend"]) for item in dispatch.call_args_list}
        said = sum("cannot take a mask" in item.args[0] for item in logger.warning.call_args_list)
        results.append((backends, said, distance(actual, stock) < TOLERANCE))
    return results
