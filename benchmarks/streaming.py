"""Measures streaming on simulated cards, beside diffusers' group offloading, and the cost model against it.

The models have the real ones' depth and proportions. The slot's rate is scaled, so that copying all weights takes as
many forwards as it does on two RTX 4090s.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import diffusers
import torch
import transformers
from diffusers.hooks import apply_group_offloading

import wrapper
from benchmarks import fit, measures, requests, saved, work
from harness import card
from harness import ranks as rank_process
from harness.tensors import distance
from wrapper.costs import CARDS, Hardware
from wrapper.devices import cuda
from wrapper.distributed.mesh import current_mesh
from wrapper.engine.config import EngineConfig
from wrapper.engine.layouts import Choice
from wrapper.engine.pipeline_spec import PipelineSpec
from wrapper.memory.blocks import size_in, slots_of
from wrapper.memory.placement import placing_of

LIMIT = 0.6  # of the denoiser's weights
LAYOUTS, REAL = {"qwen": "C2", "flux": "U2"}, {"qwen": "Qwen-Image", "flux": "FLUX.1-dev"}
RESIDENT, STREAMED, OFFLOADED = "all resident", "dit-wrapper", "diffusers, group offloading"
_SIDE, _STEPS, _WIDTH = 288, 10, 192


def build(family, width):
    """The text encoder has two fifths of the denoiser's weights, as the real ones do. The VAE is tiny."""
    shapes, head = diffusers.FluxPipeline.from_pretrained(requests.SHAPES), width // 2
    shape = {"num_attention_heads": 2, "attention_head_dim": head, "joint_attention_dim": width, "in_channels": 16}
    shape["axes_dims_rope"] = head // 4, head // 4, head // 2
    words, scheduler = shapes.text_encoder_2.config.vocab_size, diffusers.FlowMatchEulerDiscreteScheduler()
    if family == "flux":
        shape |= {"pooled_projection_dim": shapes.text_encoder.config.hidden_size, "guidance_embeds": True}
        text = transformers.T5Config(vocab_size=words, d_model=width, d_ff=20 * width, num_layers=12, num_heads=2)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        parts = {
            "text_encoder_2": transformers.T5EncoderModel(text).eval(),
            "vae": diffusers.AutoencoderKL(**blocks, block_out_channels=(8,) * 4, norm_num_groups=2, shift_factor=0.0),
            "transformer": work.build_model(family, shape),
        }
        return diffusers.FluxPipeline(**shapes.components | parts | {"scheduler": scheduler})
    text = {"vocab_size": words, "hidden_size": width, "intermediate_size": 9 * width, "num_hidden_layers": 28}
    text |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2)
    text["rope_parameters"] = {
        "rope_type": "default",
        "mrope_section": [head // 8, head // 8, head // 4],
        "rope_theta": 1e4,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": width}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    latents = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return diffusers.QwenImagePipeline(
        scheduler,
        diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 1, 2], num_res_blocks=1, **latents).eval(),
        transformers.Qwen2_5_VLForConditionalGeneration(config).eval(),
        shapes.tokenizer_2,
        work.build_model(family, shape | {"out_channels": 4}),
    )


def arguments(family, number, side=_SIDE, steps=_STEPS):
    """Each number gives another prompt and other timesteps, so that nothing is remembered from an earlier call."""
    own = {"negative_prompt": "black " * 16} if family == "qwen" else {}
    size = {"height": side, "width": side, "num_inference_steps": steps, "max_sequence_length": 32}
    size["sigmas"] = [(1 - number / 100) * (1 - step / steps) for step in range(steps)]
    prompt = " ".join(["red"] * number + ["blue"] * (16 - number))
    return {"prompt": prompt, **own, **size, "output_type": "pt", "generator": torch.Generator().manual_seed(0)}


def weights_of(pipe):
    return size_in(slots_of(pipe.transformer))


def load(folder, limit):
    pipe = wrapper.load_pipeline(folder, dtype=torch.float32, memory_limit=int(limit))
    pipe.set_progress_bar_config(disable=True)
    placing_of(pipe).host_bandwidth = 1e15  # Shards would measure the loopback.
    return pipe


class Traffic(NamedTuple):
    total: int  # bytes that have reached the card
    locked: int  # of those, straight from page-locked memory


@contextmanager
def traffic():
    """A function that gives the `Traffic` so far."""
    from harness.card import driver

    def through_the_ring(copier, target, source):
        staged.append(len(source))
        stock(copier, target, source)

    def so_far():
        counts = driver.counts()
        return Traffic(counts.pageable_to_card + counts.locked_to_card, counts.locked_to_card - sum(staged))

    staged, stock = [], cuda._StreamCopier._through_the_ring
    with patch.object(cuda._StreamCopier, "_through_the_ring", through_the_ring):
        yield so_far


def traffic_of_a_step(pipe, call):
    """Of the last one, with the pipeline's output."""
    marks = []
    with traffic() as so_far:
        output = pipe(**call, callback_on_step_end=lambda *given: marks.append(so_far()) or given[-1])[0]
    return Traffic(*(late - early for early, late in zip(*marks[-2:], strict=True))), output


def _prepare(folder, weights):
    offloaded = wrapper.parallelize(diffusers.DiffusionPipeline.from_pretrained(folder))
    offloaded.set_progress_bar_config(disable=True)
    for model in offloaded.components.values():
        if isinstance(model, torch.nn.Module) and model is not offloaded.transformer:
            model.to(rank_process.world.device)  # So that it pays for nothing but the denoiser.
    apply_group_offloading(offloaded.transformer, rank_process.world.device, num_blocks_per_group=1, use_stream=True)
    measures.prepared.update(
        {RESIDENT: load(folder, 5 * weights), STREAMED: load(folder, LIMIT * weights), OFFLOADED: offloaded}
    )


def _traffic(family):
    outputs = [measures.prepared[name](**arguments(family, 0, steps=3))[0] for name in (RESIDENT, OFFLOADED)]
    step, output = traffic_of_a_step(measures.prepared[STREAMED], arguments(family, 0, steps=3))
    return step, max(distance(each, outputs[0]) for each in (output, outputs[1]))


def _time(name, family, number, rate):
    """The seconds of a whole request with a new prompt, and of one of its later steps."""
    from harness.card import driver

    pipe, ends, stock = measures.prepared[name], [], type(measures.prepared[name].scheduler).step

    def step(*args, **kwargs):
        ends.append(time.perf_counter())
        return stock(*args, **kwargs)

    steps = {OFFLOADED: 2, RESIDENT: 5}.get(name, _STEPS)
    with driver.changed(locked_rate=rate, pageable_rate=rate / 2), patch.object(type(pipe.scheduler), "step", step):
        torch.distributed.barrier()
        start = time.perf_counter()
        pipe(**arguments(family, number, steps=steps))
        return time.perf_counter() - start, statistics.mean(late - early for early, late in itertools.pairwise(ends))


def _projected(family, folder, rate, resident_step):
    """The cards' speed is the one that gives the measured step with all weights resident."""
    pipe, degrees = measures.prepared[STREAMED], current_mesh().degrees
    spec = PipelineSpec(EngineConfig(folder, dtype="float32"), {}, pipe)
    layouts = spec.layouts(spec.defaults(()) | arguments(family, 0), 1)
    link, rooms = CARDS["4090"].link._replace(bandwidth=1e18, latency=0), (placing_of(pipe).limit,) * 2
    speed = layouts.workload.seconds(degrees, Hardware(link, (1, 1), rooms, 1e18)) / resident_step
    layouts = type(layouts)(layouts.workload, layouts.demand, layouts.parts, can_shard=False)
    return layouts.project(Choice(degrees), Hardware(link, (speed, speed), rooms, rate, rate / 2), _STEPS).seconds


def copying_over_work(family):
    """On two RTX 4090s at 1024 px: the time to copy all of the denoiser, over that of a step with it resident."""
    layouts, hardware = fit.layouts_for(*fit.MODELS[REAL[family]]), CARDS["4090"].times(2)
    weights = size_in(slots_of(layouts.parts["transformer"].model))
    return weights / hardware.host_bandwidth / layouts.workload.seconds(layouts.best(hardware).degrees, hardware)


def measure(ranks, family, rounds):
    with tempfile.TemporaryDirectory() as folder:
        (pipe := build(family, _WIDTH)).save_pretrained(folder)
        layout, weights = LAYOUTS[family], weights_of(pipe)
        ranks.run(layout, _prepare, folder, weights)
        step, error = ranks.run(layout, _traffic, family)[0]
        _, work_seconds = max(ranks.run(layout, _time, RESIDENT, family, 1, 0))
        rate, times = weights / (copying_over_work(family) * work_seconds), {}
        for index in range(rounds):
            for name in random.Random(index).sample([RESIDENT, STREAMED, OFFLOADED], 3):
                times.setdefault(name, []).append(max(ranks.run(layout, _time, name, family, index + 2, rate)))
        resident = [seconds for _, seconds in times[RESIDENT]]
        projected = ranks.run(layout, _projected, family, folder, rate, statistics.median(resident))[0]
    speeds = {
        name: {"fractions": [limit / own for limit, (_, own) in zip(resident, times[name], strict=True)]}
        for name in (STREAMED, OFFLOADED)
    }
    return speeds | {
        "bytes": step.total / weights,
        "locked": step.locked / step.total,
        "projected": projected / statistics.median(whole for whole, _ in times[STREAMED]),
        "distance": error,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rounds", type=int, default=3)
    options, ranks = parser.parse_args(), rank_process.Ranks(card.environment() | measures.KEEPING_MEMORY)
    for family in options.families:
        print(family, result := measure(ranks, family, options.rounds), flush=True)
        saved.update("streaming", {REAL[family]: result})
    ranks.close()


if __name__ == "__main__":
    main()
