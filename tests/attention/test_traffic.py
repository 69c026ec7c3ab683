"""What one block sends, when it sends it, and which kernel it uses."""

import warnings
from unittest.mock import patch

import pytest
import torch
from diffusers import attention_backend
from torch.distributed.distributed_c10d import _resolve_process_group

import wrapper
from tests.parity import TOLERANCE, build, call, distance, error_of, forward_arguments
from tests.tiny.parts import noise
from tests.tiny.qwen import embeddings
from tests.traffic import Traffic
from wrapper.attention import heads, kernels

BLOCKS = {"flux": "transformer_blocks", "qwen": "transformer_blocks", "wan": "blocks", "zimage": "layers"}


@torch.no_grad()
def _last_block(name, fp8=False, fewest_rows=heads.FEWEST_ROWS_ON_CPU, **changes):
    """The bytes of each collective of one block, and its operators."""
    pipe = build(name)
    args, kwargs = forward_arguments(name, pipe, grid=(4, 4), **changes)
    traffic = Traffic(lambda group: _resolve_process_group(group).rank())
    block = getattr(pipe.transformer, BLOCKS[name])[-1]
    block.register_forward_pre_hook(lambda *_: traffic.__enter__() and None)
    block.register_forward_hook(lambda *_: traffic.__exit__(None, None, None))
    wrapper.parallelize(pipe)
    if fp8:
        wrapper.enable_fp8_transfers(pipe)
    with patch.object(heads, "FEWEST_ROWS_ON_CPU", fewest_rows):
        pipe.transformer(*args, **kwargs)
    return traffic.sent, traffic.operators


# Tokens on each of two ranks, and the bytes that a mask adds.
SIZES = [
    ("flux", {"max_sequence_length": 8}, (8 + 16) // 2, []),
    ("qwen", embeddings([8], [8]), (8 + 16) // 2, []),
    ("qwen", embeddings([8, 3], [8, 8]), 2 * (8 + 16) // 2, [2 * 12]),
    ("wan", {}, 3 * 16 // 2, []),  # Cross-attention adds nothing.
    ("zimage", {}, 2 * (32 + 64) // 2, []),  # Nor does its mask.
]


@pytest.mark.parametrize("layout", ["U2", "R2"])
@pytest.mark.parametrize(("name", "changes", "tokens", "mask_bytes"), SIZES)
def test_collectives_and_bytes_per_block(ranks, layout, name, changes, tokens, mask_bytes):
    shard = tokens * 32 * 4
    expected = [shard // 2] * 4 if layout == "U2" else [shard] * 2  # half of q, k, v and the output; or all of k and v
    for sent, operators in ranks.run(layout, _last_block, name, **changes):
        assert sorted(sent) == mask_bytes + expected
        assert not {"_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal"} & set(operators)  # host waits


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
    letters = {"all_to_all_single": "s", "addmm": "p", "mm": "p", "wait_tensor": "w"}
    for _, operators in ranks.run(layout, _last_block, name, fewest_rows=1):
        order = "".join("a" if "scaled_dot_product" in item else letters.get(item, "") for item in operators)
        assert all(part in order for part in ORDERS[layout]), order


@pytest.mark.parametrize("layout", ["U2"])
def test_fp8_sends_bytes_and_scales_but_whole_keys(ranks, layout):
    rows = 24 * 2  # tokens x heads for the other rank
    for sent, _ in ranks.run(layout, _last_block, "wan", fp8=True):
        assert sorted(sent) == [rows * (8 + 4)] * 3 + [rows * 8 * 4]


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


def _backends(how):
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
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("default")
            actual, _ = call("qwen", pipe, **arguments)
        said = sum("cannot take a mask" in str(warning.message) for warning in caught)
        results.append(
            ({item.kwargs["backend"] for item in dispatch.call_args_list}, said, distance(actual, stock) < TOLERANCE)
        )
    return results


@pytest.mark.parametrize("can_flash", [True, False])
def test_the_gpu_kernels_are_called_with_shapes_that_torch_accepts(can_flash):
    """On the meta device, which checks the operators' signatures and shapes and computes nothing."""
    query, key = (noise(2, tokens, 3, 8).bfloat16().to("meta") for tokens in (5, 7))
    mask = None if can_flash else torch.ones(2, 1, 1, 7, dtype=torch.bool, device="meta")
    with patch.object(torch.backends.cuda, "can_use_flash_attention", return_value=can_flash):
        output, log_sum = kernels.merge(*[kernels.attend_partly(query, key, key, mask, None)] * 2)
    assert (output.shape, log_sum.shape, output.dtype) == ((2, 5, 3, 8), (2, 5, 3, 1), torch.float32)
