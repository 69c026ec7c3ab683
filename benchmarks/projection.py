"""Projects a forward's time on H100s from counted FLOPs, counted bytes and measured host time. Nothing is timed."""

import statistics

from benchmarks import saved, scale
from wrapper.costs import EXCHANGES, ForwardCost

CARDS = (2, 4, 8)


def cost(name, ranks):
    """Of one unguided forward under Ulysses."""
    family, config = scale.MODELS[name]
    counts, host = saved.read("scale")[name][str(ranks)], saved.read("host")[family]
    # The host's time was measured at the depth of the family's default configuration.
    depth = config["num_layers"] / 40 if config else 1

    def host_seconds(exchange):
        milliseconds = host["stock" if ranks == 1 else f"Ulysses 8, {exchange}"]["milliseconds"]
        return depth * statistics.median(milliseconds) / 1000

    seconds = {exchange: host_seconds(exchange) for exchange in EXCHANGES}
    attentions = counts["attentions"] if ranks > 1 else 0
    return ForwardCost(counts["flops"], counts["attention flops"], counts["sent"], attentions, seconds)
