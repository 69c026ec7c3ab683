"""Stable Diffusion 3 and 3.5, some of whose blocks attend a second time, over the image alone."""

from diffusers import SD3Transformer2DModel

from ..plans.language import Attend, Batched, Blocks, Gather, Plan, Split, modular_loops
from ..plans.registry import offer_plan
from ..refused import PAG_PROCESSORS

PLAN = Plan(
    inputs={
        "": {"block_controlnet_hidden_states": Split("image")},
        "transformer_blocks.*": {"hidden_states": Split("image"), "encoder_hidden_states": Split("text")},
    },
    outputs={"proj_out": Gather("image")},
    attention={"transformer_blocks.*.attn": Attend("image", "text"), "transformer_blocks.*.attn2": Attend("image")},
    blocks={"transformer_blocks.*": Blocks(("image",), returns=("encoder_hidden_states", "hidden_states"))},
    guidance=Batched(
        "hidden_states", "encoder_hidden_states", "pooled_projections", "timestep", "block_controlnet_hidden_states"
    ),
    pipelines=(
        "diffusers.pipelines.stable_diffusion_3",
        "diffusers.pipelines.controlnet_sd3",
        *modular_loops("stable_diffusion_3", "StableDiffusion3"),
    ),
    refused_processors={**PAG_PROCESSORS, "SD3IPAdapterJointAttnProcessor2_0": "Unload the IP-Adapter."},
)
offer_plan(SD3Transformer2DModel, PLAN)
