"""Speed-up against PSNR for each cache, cache-dit's and fewer steps, on the tiny trained model, in one process."""

import random
import statistics
import time
from dataclasses import asdict
from functools import partial

import cache_dit
import diffusers
import torch

import wrapper
from benchmarks import saved
from examples.train_shapes import FOLDER, PROMPTS, SIZE, TEXT_TOKENS

STEPS, BATCH = 50, 8
CACHES = [
    *(wrapper.FirstBlockCache(threshold=threshold) for threshold in (0.04, 0.08, 0.12, 0.2)),
    *(wrapper.DBCache(threshold=threshold) for threshold in (0.04, 0.08, 0.12, 0.2)),
    *(wrapper.BlockPrune(threshold=threshold) for threshold in (0.04, 0.08, 0.12, 0.2)),
    *(wrapper.TaylorSeer(interval=interval) for interval in (2, 3, 4, 6)),
]
# Only for the comparison of skipped steps.
LIMITED = wrapper.DBCache(
    first_blocks=2, last_blocks=1, taylor_order=0, max_cached_steps=20, max_continuous_cached_steps=2
)


def load():
    # A class of its own, because cache-dit patches the pipeline's class.
    pipe = type("FluxPipeline", (diffusers.FluxPipeline,), {}).from_pretrained(FOLDER)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def with_cache_dit(cache):
    policy = cache.policy()
    config = (cache_dit.DBPruneConfig if policy.block_by_block else cache_dit.DBCacheConfig)(
        Fn_compute_blocks=policy.first_blocks,
        Bn_compute_blocks=policy.last_blocks,
        residual_diff_threshold=policy.threshold,
        max_warmup_steps=policy.warmup_steps,
        max_cached_steps=policy.most_in_all or -1,
        max_continuous_cached_steps=policy.most_in_a_row or -1,
    )
    calibrator = cache_dit.TaylorSeerCalibratorConfig(taylorseer_order=policy.order) if policy.order else None
    return cache_dit.enable_cache(load(), cache_config=config, calibrator_config=calibrator)


def contenders():
    """For each series and setting: the pipeline, and its number of steps."""
    yield ("stock", ""), (load(), STEPS)
    for steps in (25, 17, 12):
        yield ("fewer steps", f"{steps} steps"), (load(), steps)
    for cache in (*CACHES, LIMITED):
        name = type(cache).__name__ + (" with limits" if cache is LIMITED else "")
        setting = " ".join(f"{key} {value}" for key, value in asdict(cache).items() if key in ("threshold", "interval"))
        yield (name, setting), (wrapper.enable_cache(load(), cache), STEPS)
        if not isinstance(cache, wrapper.TaylorSeer):  # cache-dit has no cache on a fixed schedule.
            yield (f"cache-dit {name}", setting), (with_cache_dit(cache), STEPS)


@torch.no_grad()
def run(pipe, steps, prompts, seed):
    """The pictures, the seconds from embeddings to latents, and the steps at which a middle block was skipped."""
    text, pooled, _ = pipe.encode_prompt(prompts, max_sequence_length=TEXT_TOKENS)
    call = partial(pipe, prompt_embeds=text, pooled_prompt_embeds=pooled, height=SIZE, width=SIZE, output_type="latent")
    computed, middle = set(), pipe.transformer.single_transformer_blocks[2].attn
    with middle.register_forward_hook(wrapper.tokenwise(lambda *_: computed.add(pipe.scheduler.step_index or 0))):
        start = time.perf_counter()
        latents = call(num_inference_steps=steps, generator=torch.Generator().manual_seed(seed))[0]
        seconds = time.perf_counter() - start
    latents = pipe._unpack_latents(latents, SIZE, SIZE, pipe.vae_scale_factor) / pipe.vae.config.scaling_factor
    pictures = pipe.vae.decode(latents + pipe.vae.config.shift_factor).sample.clamp(-1, 1) / 2
    return pictures, seconds, sorted(set(range(steps)) - computed)


def main():
    torch.set_num_threads(1)
    pipes, prompts = dict(contenders()), random.Random(0).sample(PROMPTS, len(PROMPTS))
    runs = {key: [] for key in pipes}
    for index, first in enumerate([*range(0, len(prompts), BATCH)] * 2):  # Each round has a seed of its own.
        for key in random.Random(index).sample(list(pipes), len(pipes)):
            runs[key].append(run(*pipes[key], prompts[first : first + BATCH], index))
    stock, results = runs.pop(("stock", "")), {}
    for (series, setting), rounds in runs.items():
        pairs = list(zip(rounds, stock, strict=True))
        errors = torch.cat([(ours[0] - theirs[0]).square().mean((1, 2, 3)) for ours, theirs in pairs])
        results.setdefault(series, {})[setting] = result = {
            "speed-up": statistics.median(theirs[1] / ours[1] for ours, theirs in pairs),
            "psnr": float(-10 * errors.clamp_min(1e-10).log10().mean()),
            "skipped": [skipped for _, _, skipped in rounds],
        }
        print(f"{series}, {setting}: {result['speed-up']:.2f} times, {result['psnr']:.1f} dB")
    saved.update("caches", results)


if __name__ == "__main__":
    main()
