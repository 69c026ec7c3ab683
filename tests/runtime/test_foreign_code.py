"""Users' hooks and layers get the tensors of one rank, wherever they are, and the rest of the model stays divided."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import wrapper
from harness import ranks as rank_process
from harness.tensors import distance
from tests.parity import TOLERANCE, assert_exact, build, call, compare, error_of, outcome, result_of, stock_call
from tests.tiny import CASES
from wrapper.wan import wan_xfuser

FAMILIES = ["flux", "qwen", "wan", "zimage"]


def _on_activations(change, value):
    return tree_map_only(Tensor, lambda item: change(item) if _is_activation(item) else item, value)


def _is_activation(item):
    return isinstance(item, Tensor) and item.is_floating_point() and item.ndim > 1 and item.is_contiguous()


def mixed(tensor):
    """It depends on every token, and on their order, whichever axis has them."""
    for dim in range(tensor.ndim - 1):
        tensor = tensor + 0.1 * tensor.roll(1, dim) - 0.1 * tensor.mean(dim, keepdim=True)
    return tensor


def scaling_hook(module, seen):
    module.register_forward_hook(lambda _, args, output: _on_activations(lambda item: 1.1 * item, output))


def mixing_hook(module, seen):
    module.register_forward_hook(lambda _, args, output: _on_activations(mixed, output))


def mixing_pre_hook(module, seen):
    module.register_forward_pre_hook(lambda _, *given: _on_activations(mixed, given), with_kwargs=True)


def hook_in_place(module, seen):
    def edit(_, args, output):
        _on_activations(lambda item: item.copy_(mixed(item)), output)

    module.register_forward_hook(edit)


def looking_hook(module, seen):
    def look(_, args, output):
        seen.extend((module, item.clone()) for item in tree_leaves((args, output)) if isinstance(item, Tensor))

    module.register_forward_hook(look)


def mixing_subclass(module, seen):
    class Mixing(type(module)):
        def forward(self, *args, **kwargs):
            return _on_activations(mixed, super().forward(*args, **kwargs))

    module.__class__ = Mixing


def mixing_forward(module, seen):
    forward = module.forward
    module.forward = lambda *args, **kwargs: _on_activations(mixed, forward(*args, **kwargs))


KINDS = [scaling_hook, mixing_hook, mixing_pre_hook, hook_in_place, looking_hook, mixing_subclass, mixing_forward]


def denoiser_of(pipe):
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer or pipe.transformer_2


def paths_that_run(name):
    pipe, paths = build(name), set()
    for path, module in list(denoiser_of(pipe).named_modules())[1:]:
        module.register_forward_hook(lambda *_, path=path: paths.add(path))
    result_of(name, pipe)
    return sorted(paths)


def _with_code(name, additions, is_wrapped):
    """The results of two calls, since the first forward of a shape runs whole, and what the hooks have seen."""
    pipe, seen = build(name), []
    if is_wrapped:
        wrapper.parallelize(pipe)
    for kind, path in additions:
        kind(denoiser_of(pipe).get_submodule(path), seen)
    calls, paths = (
        [call(name, pipe) for _ in range(2)],
        {item: path for path, item in denoiser_of(pipe).named_modules()},
    )
    return calls, [(paths[module], tensor) for module, tensor in seen]


def _differences(seen, expected):
    """Where a hook has seen something else than on one rank."""
    return [
        (place, tensor.shape, stock.shape)
        for (place, tensor), (stock_place, stock) in zip(seen, expected, strict=True)
        if (place, tensor.shape) != (stock_place, stock.shape) or not _is_close(tensor, stock)
    ]


def _is_close(actual, expected):
    if actual.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    return torch.equal(actual, expected) or distance(actual.float(), expected.float()) < TOLERANCE


def _compare_with_code(name, additions):
    (stock, stock_seen), (wrapped, seen) = (_with_code(name, additions, is_wrapped) for is_wrapped in (False, True))
    assert not _differences(seen, stock_seen), _differences(seen, stock_seen)[:4]
    return list(map(outcome, wrapped, stock))


@pytest.mark.parametrize("layout", ["U2", "R3", "C2xU2"])
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 8))])
def test_drawn_code_at_drawn_places(ranks, layout, name, seed):
    for cases in ranks.run(layout, _drawn, name, f"{name}/{layout}/{seed}"):
        for additions, outcomes in cases:
            assert all(item.distance < TOLERANCE for item in outcomes), (additions, outcomes)


def _drawn(name, seed):
    chance, paths = random.Random(seed), paths_that_run(name)
    draws = [[(chance.choice(KINDS), chance.choice(paths)) for _ in range(count)] for count in (1, 2, 3)]
    return [(str(additions), _compare_with_code(name, additions)) for additions in draws]


FEED_FORWARDS = {
    "flux": "transformer_blocks.0.ff",
    "qwen": "transformer_blocks.0.img_mlp",
    "wan": "blocks.0.ffn",
    "zimage": "layers.0.feed_forward",
}


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize("kind", [mixing_hook, mixing_subclass])
@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_layer_with_the_code_is_whole(ranks, layout, name, kind):
    for (first, second), effect in ranks.run(layout, _at_a_feed_forward, name, kind):
        assert max(first.distance, second.distance) < TOLERANCE < effect / 10
        assert second.work < 0.75


def _at_a_feed_forward(name, kind):
    additions = [(kind, FEED_FORWARDS[name])]
    (stock, _), _ = _with_code(name, additions, False)
    return _compare_with_code(name, additions), distance(stock[0], stock_call(name)[0])


@pytest.mark.parametrize("layout", ["U3"])
@pytest.mark.parametrize(
    "name", [name if name in FAMILIES else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]
)
def test_a_hook_on_each_layer_sees_the_tensors_of_one_rank(ranks, layout, name):
    assert_exact(ranks.run(layout, _looking_everywhere, name))


def _looking_everywhere(name):
    """In two rounds, since one layer whose axis is unknown has the whole forward run undivided."""
    paths = paths_that_run(name)
    rounds = [[path for path in paths if path.count(".") <= 1], [path for path in paths if path.count(".") > 1]]
    return [item for some in rounds for item in _compare_with_code(name, [(looking_hook, path) for path in some])]


@pytest.mark.parametrize("layout", ["C2xU2"])
def test_a_hook_on_one_rank_may_look_but_not_edit_in_place(ranks, layout):
    results = ranks.run(layout, _on_one_rank)
    assert [has_seen_all for _, has_seen_all, _ in results] == [False, True, False, False]
    for wrapped, _, message in results:
        assert wrapped.distance < TOLERANCE and "The ranks disagree" in message


def _on_one_rank():
    stock, pipe, expected, seen = build("wan"), wrapper.parallelize(build("wan")), [], []
    looking_hook(stock.transformer.blocks[0].ffn, expected)
    if rank_process.world.rank == 1:
        looking_hook(pipe.transformer.blocks[0].ffn, seen)
    wrapped = compare("wan", stock, pipe)
    has_seen_all = len(seen) == len(expected) and all(
        _is_close(a[1], b[1]) for a, b in zip(seen, expected, strict=True)
    )
    if rank_process.world.rank == 1:
        hook_in_place(pipe.transformer.blocks[0].ffn, seen)
    return wrapped, has_seen_all, error_of(result_of, "wan", pipe)


@pytest.mark.parametrize("layout", ["U2", "C2"])
def test_a_hook_that_a_callback_adds_counts_from_the_next_step(ranks, layout):
    assert max(ranks.run(layout, _added_in_a_callback)) < TOLERANCE


def _added_in_a_callback():
    def add(pipe, step, timestep, tensors):
        if step == 0:
            mixing_hook(pipe.transformer.blocks[0].ffn, [])
        return tensors

    result = partial(result_of, "wan", num_inference_steps=3, callback_on_step_end=add)
    return distance(result(wrapper.parallelize(build("wan"))), result(build("wan")))


class MixingProcessor(FluxAttnProcessor):
    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        return super().__call__(attn, mixed(hidden_states), encoder_hidden_states, attention_mask, image_rotary_emb)


def mixing_processor(module, seen):
    module.set_processor(MixingProcessor())


def mixing_method(module, seen):
    """The class's `forward` stays stock, and calls this."""

    class Mixing(type(module)):
        def gelu(self, gate):
            return super().gelu(mixed(gate))

    module.__class__ = Mixing


def convolving_adapter(module, seen):
    """Only torch's own layers, one of which mixes neighbouring tokens."""
    module.net.append(nn.AvgPool2d((3, 1), 1, (1, 0)))


@pytest.mark.parametrize("layout", ["U3"])
def test_a_processor_a_method_and_an_adapter_that_mix_tokens(ranks, layout):
    additions = [
        (mixing_processor, "transformer_blocks.0.attn"),
        (mixing_processor, "single_transformer_blocks.0.attn"),
        (mixing_method, "transformer_blocks.0.ff_context.net.0"),
        (convolving_adapter, "transformer_blocks.0.ff"),
    ]
    assert_exact(ranks.run(layout, _compare_with_code, "flux", additions))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_declared_hook_gets_only_this_ranks_tokens(ranks, layout):
    for lengths, whole_lengths in ranks.run(layout, _declared):
        assert max(lengths) < min(whole_lengths)


def _declared():
    def lengths(pipe):
        seen = []
        hook = wrapper.tokenwise(lambda _, args, output: seen.append(output.shape[1]))
        pipe.transformer.blocks[0].ffn.register_forward_hook(hook)
        result_of("wan", pipe)
        return seen

    return lengths(wrapper.parallelize(build("wan"))), lengths(build("wan"))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_base_class_plan_that_does_not_fit_is_found_by_numbers(ranks, layout):
    for message in ranks.run(layout, _wrongly_declared_subclass):
        assert "has no plan of its own" in message and "wrapper.check_plan" in message


def _wrongly_declared_subclass():
    pipe = build("wan")
    pipe.transformer.__class__ = type("Finetune", (type(pipe.transformer),), {})
    hook = wrapper.tokenwise(lambda _, args, output: 10 * mixed(output))
    pipe.transformer.blocks[0].ffn.register_forward_hook(hook)
    return error_of(result_of, "wan", wrapper.parallelize(pipe))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_plan_whose_shards_cannot_be_joined_runs_whole(ranks, layout):
    for wrapped, description in ranks.run(layout, _not_joinable):
        assert wrapped.distance < TOLERANCE and wrapped.work == 1 and "your code at blocks.0.ffn" in description


def _not_joinable():
    stock, pipe = build("wan"), wrapper.parallelize(build("wan"), replace(wan_xfuser.PLAN, gathers_for_layers=False))
    for each in (stock, pipe):
        mixing_hook(each.transformer.blocks[0].ffn, [])
    return compare("wan", stock, pipe), wrapper.describe(pipe)


@pytest.mark.parametrize("layout", ["C2"])
@pytest.mark.parametrize(("name", "path"), [("flux-controlnet", "transformer_blocks.0.ff"), ("sdxl", "mid_block")])
def test_with_a_controlnet_and_in_a_unet(ranks, layout, name, path):
    assert_exact(ranks.run(layout, _compare_with_code, name, [(mixing_hook, path), (looking_hook, path)]))


@pytest.mark.parametrize("layout", ["U2"])
def test_with_a_step_cache_and_with_shards(ranks, layout):
    for cached, sharded in ranks.run(layout, _with_features):
        assert max(*cached, *sharded) < TOLERANCE


def _with_features():
    def results(*changes):
        pipe = build("wan")
        mixing_hook(pipe.transformer.blocks[1].ffn, [])
        for change in changes:
            change(pipe)
        return [result_of("wan", pipe, num_inference_steps=5) for _ in range(2)]

    cache = partial(wrapper.enable_cache, cache=wrapper.FirstBlockCache(threshold=10.0))
    return (
        list(map(distance, results(wrapper.parallelize, cache), results(cache))),
        list(map(distance, results(wrapper.parallelize, wrapper.shard_weights), results())),
    )


@pytest.mark.parametrize("layout", ["U2"])
def test_in_a_parallel_vae(ranks, layout):
    assert max(ranks.run(layout, _in_the_vae)) < TOLERANCE


def _in_the_vae():
    def picture(pipe):
        mixing_hook(pipe.vae.decoder.conv_in, [])
        return result_of("flux", pipe, output_type="pt")

    return distance(picture(wrapper.parallelize_vae(wrapper.parallelize(build("flux")))), picture(build("flux")))


@pytest.mark.parametrize("layout", ["U2"])
def test_a_replaced_layer_that_takes_no_tensor(ranks, layout):
    assert_exact(ranks.run(layout, _compare_with_code, "qwen", [(mixing_forward, "pos_embed")]))
