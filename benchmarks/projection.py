"""Projects a forward's time on GPUs from counted FLOPs, counted bytes and measured host time. Nothing is timed."""

import statistics
from dataclasses import replace

from benchmarks import saved, scale, work
from wrapper.costs import ASSUMED, EXCHANGES, SCHEDULES, ForwardCost, Link
from wrapper.degrees import Workload

CARDS = (2, 4, 8)
_L20_FORWARD_SECONDS = 23.56 / 28  # of FLUX.1-dev on one card, in cache-dit's figures, which gives an L20's speed
# The peers' published seconds for one forward: the model, the cards, their number, and whether it is Ring.
PUBLISHED = {
    "cache-dit, FLUX.1, 2 L20": ("FLUX.1", "L20", 2, False, 13.80 / 28),
    "cache-dit, FLUX.1, 4 L20": ("FLUX.1", "L20", 4, False, 8.28 / 28),
    "cache-dit, Z-Image-Turbo, 2 L20": ("Z-Image", "L20", 2, False, 3.19 / 9),
    "cache-dit, Z-Image-Turbo, 4 L20": ("Z-Image", "L20", 4, False, 1.98 / 9),
    "diffusers, FLUX.1, 4 L20": ("FLUX.1", "L20", 4, False, 1 / 3.56),
    "diffusers, FLUX.1, 4 L20, Ring": ("FLUX.1", "L20", 4, True, 1 / 2.85),
    "diffusers, FLUX.1, 4 RTX 4090": ("FLUX.1", "4090", 4, False, 1 / 3.95),
    "diffusers, FLUX.1, 4 RTX 4090, Ring": ("FLUX.1", "4090", 4, True, 1 / 2.98),
}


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
    size = work.FULL_TOKENS[family]
    tokens = size["frames"] * size["rows"] * size["columns"] + size["text"]
    attentions = counts["attentions"] if ranks > 1 else 0
    return ForwardCost(counts["flops"], counts["attention flops"], counts["sent"], attentions, seconds, tokens / ranks)


def seconds(name, ranks, hardware):
    return cost(name, ranks).seconds(hardware.link, hardware.speeds[0])


def for_a_peer(name, card, ranks, is_ring):
    """Its seconds on PCIe 4 x16, where Ulysses hides nothing and Ring hides behind attention."""
    hardware, own = ASSUMED["4090, PCIe 4 x16"], cost(name, ranks)
    speed = cost("FLUX.1", 1).flops / _L20_FORWARD_SECONDS if card == "L20" else hardware.speeds[0]
    own = replace(own, sent=own.sent * ranks / 2) if is_ring else own
    return own.card_seconds(hardware.link, speed, SCHEDULES[is_ring])


def on_a_shaped_link(load, exchange):
    """The fraction of the limit for real proportions, where Ulysses' bytes take `load` of a rank's ideal time."""
    own = Workload(12, 1152, width=768).forward_cost(2, 1)
    return 1 / own.card_seconds(Link(0, own.sent / load), own.flops, exchange)
