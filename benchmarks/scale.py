"""Counts one rank's FLOPs and traffic at the real models' sizes, on the meta device with a fake process group."""

import torch
from torch.utils.flop_counter import FlopCounterMode

import wrapper
from benchmarks import saved, work
from harness.simulation import fake_mesh, fake_ranks
from harness.traffic import Traffic
from wrapper.plans.sizes import workload_of
from wrapper.wrapping.division import plan_of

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
    with fake_ranks(ranks), fake_mesh():
        wrapper.parallelize_model(model)
        with FlopCounterMode(display=False) as flops, Traffic() as traffic:
            output = model(**arguments)[0][0]
        wrapper.restore(model)
    by_operator = {operator.__name__: count for operator, count in flops.get_flop_counts()["Global"].items()}
    return {
        "flops": flops.get_total_flops(),
        "attention flops": sum(
            count for name, count in by_operator.items() if name not in ("mm", "addmm", "convolution")
        ),
        "attentions": workload_of(model, plan_of(model)).blocks,
        "sent": sum(traffic.sent),
        "output": output.nbytes,
    }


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
