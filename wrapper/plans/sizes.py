"""The sizes of a model that decide what dividing it costs."""

from torch import nn

from ..degrees import Workload
from .language import LOCAL, Plan
from .paths import find


def workload_of(model: nn.Module, plan: Plan, tokens: int = 1) -> Workload:
    """For a UNet, `tokens` are the latent's pixels."""
    paths = [path for path, rule in plan.attention.items() if rule is not LOCAL]
    found = [layer for path in paths for layer in find(model, path)]
    layers = [layer for layer in found if not getattr(layer, "is_cross_attention", False)] or [model]
    linears = (next(item for item in layer.modules() if isinstance(item, nn.Linear)) for layer in layers)
    width = max(linear.in_features for linear in linears)
    counts = (getattr(layers[0], name, None) for name in ("heads", "num_heads", "num_attention_heads"))
    heads = next(filter(None, counts), 1)
    if levels := getattr(
        model, "down_blocks", None
    ):  # Most of its attention is in the smallest map, and trades no heads.
        heads, tokens = 1, max(1, tokens // 4 ** (len(levels) - 1))
    return Workload(heads, tokens, width=width, blocks=len(layers), has_lanes=plan.lanes is not None)
