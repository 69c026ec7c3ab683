"""Runs tiny pipelines on the ranks that torchrun started, and compares each with the stock pipeline."""

import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import FluxPipeline
from diffusers.utils import make_image_grid

import wrapper
from examples import train_shapes
from harness import ranks
from tests import parity
from tests.tiny import FAMILIES

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
world = ranks.world = wrapper.initialize()
report = print if world.should_save else lambda *_: None


def draw_shapes(pipe):
    size = {"height": train_shapes.SIZE, "width": train_shapes.SIZE, "max_sequence_length": train_shapes.TEXT_TOKENS}
    with parity.counting_tokens(pipe) as counts:
        generator = torch.Generator().manual_seed(0)
        return pipe(train_shapes.PROMPTS, **size, generator=generator, output_type="np").images, counts


def show(name, pipe, run):
    """Run the pipeline before and after wrapping it, and save the second result. Returns whether they are equal."""
    stock = run(pipe)
    wrapped = run(wrapper.parallelize(pipe))
    outcome, results = parity.outcome(wrapped, stock), np.asarray(wrapped[0])
    path = folder / f"{name}.{'mp4' if results.ndim == 5 else 'png'}"
    if world.should_save and results.ndim == 5:
        wrapper.save_video(results[0], path, fps=8)
    elif world.should_save:
        columns = min(len(results), 10)
        make_image_grid(pipe.numpy_to_pil(results), len(results) // columns, columns).save(path)
    report(f"{name:8}{outcome.distance:21.1e}{outcome.work:15.0%}  {path}")
    return outcome.distance < parity.TOLERANCE


trained = FluxPipeline.from_pretrained(train_shapes.FOLDER).to(world.device)
trained.set_progress_bar_config(disable=True)
report(f'\n`shapes` is a tiny FLUX that has learned prompts such as "{train_shapes.PROMPTS[0]}".')
report("The others have random weights, and give noise. What matters is that it equals the stock pipeline's.\n")
report(f"{'model':8}{'distance from stock':>21}{'work per rank':>15}  saved as")
are_exact = [show("shapes", trained, draw_shapes)]
for family in FAMILIES:
    arguments = {"grid": (9, 7), "output_type": "np"}
    are_exact.append(show(family, parity.build(family), lambda pipe: parity.call(family, pipe, **arguments)))  # noqa: B023

report("\nDistance is relative L2. Work is the tokens that rank 0 put through attention, against the stock pipeline.")
wrapper.shutdown()
sys.exit(0 if all(are_exact) else "A result differs from the stock pipeline's.")
