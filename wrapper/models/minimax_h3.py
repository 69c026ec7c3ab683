"""MiniMax-H3. Text, video and audio are packed into one sequence by index, and unpacked in the same way."""

from diffusers import AutoencoderKLMiniMaxH3, MiniMaxH3Transformer3DModel

from ..memory.vae import register_token_decoder
from ..plans.language import LOCAL, Attend, Blocks, Gather, Plan, Split
from ..plans.registry import offer_plan

_FOR_EACH_TOKEN = Split("packed", dim=0)

PLAN = Plan(
    inputs={
        "transformer_blocks.*": {"hidden_states": Split("packed"), "adaln_indices": _FOR_EACH_TOKEN},
        "norm_out": {"timestep_indices": _FOR_EACH_TOKEN},
    },
    outputs={"rope": _FOR_EACH_TOKEN, "proj_out": Gather("packed"), "audio_proj_out": Gather("packed")},
    attention={"transformer_blocks.*.attn": Attend("packed"), "token_refiner.**.attn": LOCAL},
    blocks={"transformer_blocks.*": Blocks(("packed",))},
)

offer_plan(MiniMaxH3Transformer3DModel, PLAN)

# The VAE's decoder is a transformer too. Its encoder sees only a few key frames, and stays whole.
DECODER_PLAN = Plan(
    inputs={"transformer_blocks.*": {"hidden_states": Split("patches")}},
    outputs={"rope": Split("patches"), "proj_out": Gather("patches")},
    attention={"transformer_blocks.*.attn": Attend("patches")},
)
register_token_decoder(AutoencoderKLMiniMaxH3, DECODER_PLAN)
