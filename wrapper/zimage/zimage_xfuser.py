"""Z-Image, with Omni and the ControlNets.

Image and caption pass through refiners of their own, and are then joined sample by sample, for which they must be
whole. So each stage is split and gathered in turn. Masks stay whole: attention takes its part without sending any.
"""

from diffusers import ZImageControlNetModel, ZImageTransformer2DModel
from diffusers.models.controlnets import controlnet_z_image
from diffusers.models.transformers import transformer_z_image
from torch import Tensor

from ..compat import tree_leaves
from ..distributed.layout import Layout
from ..plans.language import Arguments, Attend, Batched, Blocks, Gather, Plan, Residuals, Split, modular_loops
from ..plans.registry import offer_plan
from ..wrapping.division import divide
from ..wrapping.pipeline import Pipeline

__all__ = ["parallelize_transformer"]

_PROCESSORS = (transformer_z_image.ZSingleStreamAttnProcessor, controlnet_z_image.ZSingleStreamAttnProcessor)


def _attention(stages: dict[str, str]) -> dict[str, Attend]:
    return {f"{blocks}.*.attention": Attend(segment, early_values=_PROCESSORS) for blocks, segment in stages.items()}


def _count_tokens(model: ZImageTransformer2DModel, arguments: Arguments) -> tuple[int, int]:
    """Of the first sample, whose latents (channels, frames, rows, columns) have 2 x 2 patches. Omni's are several."""
    image = sum(latent[0].numel() // 4 for latent in tree_leaves(arguments["x"][0]))
    return len(arguments["x"]), image + sum(map(len, tree_leaves(arguments["cap_feats"][0])))


_REFINERS = {"noise_refiner": "image", "context_refiner": "text", "siglip_refiner": "siglip"}
_STAGES = {**_REFINERS, "layers": "joint"}
_PER_TOKEN = ("x", "freqs_cis", "noise_mask")

PLAN = Plan(
    inputs={
        "": {"controlnet_block_samples": Residuals(Split("joint"))},
        **{f"{blocks}.*": dict.fromkeys(_PER_TOKEN, Split(segment)) for blocks, segment in _STAGES.items()},
        "all_final_layer.*": {"noise_mask": Split("joint")},
    },
    outputs={
        **{f"{blocks}.-1": Gather(segment) for blocks, segment in _REFINERS.items()},
        "all_final_layer.*": Gather("joint"),
    },
    attention=_attention(_STAGES),
    lanes=_count_tokens,
    guidance=Batched("x", "t", "cap_feats", "siglip_feats", "image_noise_mask", lists=True),
    blocks={"layers.*": Blocks(("joint",), returns=("x",), mask="attn_mask")},
    pipelines=("diffusers.pipelines.z_image", *modular_loops("z_image", "ZImage")),
)


def _note_variant(model: ZImageControlNetModel, arguments: Arguments, layout: Layout) -> None:
    layout.notes["layers_refine"] = model.add_control_noise_refiner == "control_layers"


def _end_refining(stack: Tensor, layout: Layout) -> Tensor:
    """One variant runs its control layers twice: first on the image alone, before the noise refiner has run."""
    if layout.notes["layers_refine"] and "image" not in layout.segments:
        stack = layout.gather(stack, "joint", dim=-2)
        layout.forget("joint")
    return stack


_SHARED_STAGES = {"noise_refiner": "image", "context_refiner": "text"}
_CONTROL_STAGES = {"control_noise_refiner": "image", **_SHARED_STAGES, "control_layers": "joint"}

# A control block takes its own state first, and returns it stacked with the hints on a new leading axis.
CONTROLNET_PLAN = Plan(
    prepare=_note_variant,
    inputs={
        f"{blocks}.*": {0: Split(segment, dim=-2), "x": Split(segment), "freqs_cis": Split(segment)}
        for blocks, segment in _CONTROL_STAGES.items()
    },
    outputs={
        "control_noise_refiner.-1": Gather("image", dim=-2),
        "noise_refiner.*": Gather("image"),  # After each, because whole hints are added between them.
        "context_refiner.-1": Gather("text"),
        "control_layers.-1": _end_refining,
        "": Residuals(Gather("joint")),
    },
    attention=_attention(_CONTROL_STAGES),
    guidance=Batched("x", "t", "cap_feats", "control_context", lists=True, gathers=False),
    lanes=PLAN.lanes,
    pipelines=PLAN.pipelines,
)

MODELS = (ZImageTransformer2DModel,)
offer_plan(ZImageTransformer2DModel, PLAN)
offer_plan(ZImageControlNetModel, CONTROLNET_PLAN)


def parallelize_transformer(pipe: Pipeline) -> Pipeline:
    """Make a Z-Image pipeline run on all ranks of this replica, in place.

    Args:
        pipe: The pipeline. From now on, every rank of the replica must make the same calls of it.

    Returns:
        `pipe`.

    Raises:
        UsageError: It is of another family.
        StateError: `wrapper.initialize` has not been called.
        UnsupportedError: One of its processors or hooks cannot be divided exactly.

    Example:
        >>> parallelize_transformer(pipe)
    """
    return divide(pipe, MODELS)
