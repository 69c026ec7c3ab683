"""Counts one rank's FLOPs and traffic at the real models' sizes, on the meta device with a fake process group."""

from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from benchmarks import saved, work
from tests.traffic import Traffic
from wrapper.distributed.collectives import Group
from wrapper.distributed.groups import Grid, Replica
from wrapper.patching import division, forward

MODELS = {
    "FLUX.1": ("flux", {}),
    "Qwen-Image": ("qwen", {}),
    "Wan 14B": ("wan", {}),
    "Wan 1.3B": ("wan", {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}),
    "Z-Image": ("zimage", {}),
}
RANK_COUNTS = (2, 4, 8, 16, 32, 64)


@torch.no_grad()
def count(model, arguments, ranks):
    """The FLOPs and bytes sent of one forward under Ulysses, on rank 0, which has the longest shards."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    everyone = Group.of(dist.group.WORLD)
    grid = Grid(everyone, everyone, everyone.neighbours(1))
    replica = Replica(grid, grid, everyone.neighbours(1))  # With no CPU group, inputs are not compared.
    with (
        patch.object(division, "current_replica", return_value=replica),
        patch.object(forward, "current_replica", return_value=replica),
    ):
        pipe = wrapper.parallelize(work.Holder(model))
        with FlopCounterMode(display=False) as flops, Traffic(lambda _: 0) as traffic:
            output = model(**arguments)[0][0]
    wrapper.restore(pipe)
    dist.destroy_process_group()
    return {"flops": flops.get_total_flops(), "sent": sum(traffic.sent), "output": output.nbytes}


def main():
    for name, (family, config) in MODELS.items():
        with torch.device("meta"):
            model = work.build_model(family, config).to(torch.bfloat16)
        arguments = work.forward_arguments(family, model, **work.FULL_TOKENS[family])
        counts = {ranks: count(model, arguments, ranks) for ranks in (1, *RANK_COUNTS)}
        print(name, f"8 x rank 0's FLOPs over the stock model's: {8 * counts[8]['flops'] / counts[1]['flops']:.3f}")
        saved.update("scale", {name: counts})


if __name__ == "__main__":
    main()
