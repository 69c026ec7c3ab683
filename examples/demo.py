"""Runs a tiny pipeline of each family on the ranks that torchrun started, and compares it with the stock pipeline."""

import sys
from pathlib import Path

from diffusers.utils import encode_video

import wrapper
from tests import parity, ranks
from tests.tiny import FAMILIES

folder = Path(sys.argv[1])
world = ranks.world = wrapper.initialize()
report = print if world.should_save else lambda *_: None

report("\nThe weights are random, so the results look like noise. What matters is that they equal the stock ones.\n")
report(f"{'family':8}{'distance from stock':>21}{'work per rank':>15}  saved as")
is_exact = True
for family in FAMILIES:
    pipe = parity.build(family)
    arguments = {"grid": (9, 7), "output_type": "np"}
    stock = parity.call(family, pipe, **arguments)
    wrapped = parity.call(family, wrapper.parallelize(pipe), **arguments)
    outcome, result = parity.outcome(wrapped, stock), wrapped[0][0]
    is_exact &= outcome.distance < parity.TOLERANCE

    is_video = result.ndim == 4
    path = folder / f"{family}.{'mp4' if is_video else 'png'}"
    if world.should_save:
        folder.mkdir(parents=True, exist_ok=True)
        if is_video:
            encode_video(result, fps=8, output_path=str(path))
        else:
            pipe.numpy_to_pil(result)[0].save(path)
    report(f"{family:8}{outcome.distance:21.1e}{outcome.work:15.0%}  {path}")

report("\nDistance is relative L2. Work is the tokens that rank 0 put through attention, against the stock pipeline.")
wrapper.shutdown()
sys.exit(0 if is_exact else "A result differs from the stock pipeline's.")
