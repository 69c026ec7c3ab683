"""The work that is timed, with random weights: a small reference size, and the real models' sizes."""

import diffusers
import torch

from harness.tensors import randomise_zeros

MODELS = {
    "flux": diffusers.FluxTransformer2DModel,
    "qwen": diffusers.QwenImageTransformer2DModel,
    "wan": diffusers.WanTransformer3DModel,
    "zimage": diffusers.ZImageTransformer2DModel,
}
_HEADS = {"num_attention_heads": 8, "attention_head_dim": 64}
_ROPE = {"axes_dims_rope": (16, 24, 24), "joint_attention_dim": 512}

# Three blocks of 8 heads x 64, on 2048 image tokens and 128 text tokens.
REFERENCE = {
    "flux": {**_HEADS, **_ROPE, "num_layers": 1, "num_single_layers": 2},
    "qwen": {**_HEADS, **_ROPE, "num_layers": 3},
    "wan": {**_HEADS, "num_layers": 3, "text_dim": 512, "ffn_dim": 1536},
    "zimage": {
        "dim": 512, "n_heads": 8, "n_kv_heads": 8, "n_layers": 1, "n_refiner_layers": 2, "cap_feat_dim": 512,
        "axes_dims": [16, 24, 24],
    },
}  # fmt: skip
REFERENCE_TOKENS = {"frames": 1, "rows": 32, "columns": 64, "text": 128}

# The real models' proportions at 1024 px, where attention is a fifth of the work: six blocks with 1.5 tokens for each
# feature. Wan's and Z-Image's text is shortened with the rest.
_WIDE = {**_HEADS, "num_attention_heads": 12}
PROPORTIONAL = {
    "flux": {**_WIDE, **_ROPE, "num_layers": 2, "num_single_layers": 4},
    "qwen": {**_WIDE, **_ROPE, "num_layers": 6},
    "wan": {**_WIDE, "num_layers": 6, "text_dim": 512, "ffn_dim": 2048},
    "zimage": REFERENCE["zimage"] | {"dim": 768, "n_heads": 12, "n_kv_heads": 12, "n_layers": 5, "n_refiner_layers": 1},
}
PROPORTIONAL_TOKENS = {
    "flux": {"frames": 1, "rows": 32, "columns": 32, "text": 128},
    "qwen": {"frames": 1, "rows": 32, "columns": 35, "text": 32},
    "wan": {"frames": 1, "rows": 32, "columns": 36, "text": 32},
    "zimage": {"frames": 1, "rows": 32, "columns": 35, "text": 32},
}
PROPORTIONAL_BYTES = 6 * 1152 * 768 * 4  # that each of two ranks sends in a forward under Ulysses, in fp32

# The constructors' defaults are the released models. Tokens are those of each pipeline's default size.
FULL_TOKENS = {
    "flux": {"frames": 1, "rows": 64, "columns": 64, "text": 512},
    "qwen": {"frames": 1, "rows": 64, "columns": 64, "text": 128},
    "wan": {"frames": 21, "rows": 30, "columns": 52, "text": 512},
    "zimage": {"frames": 1, "rows": 64, "columns": 64, "text": 128},
}
# Full-size blocks, but only a few of them, and Wan's of 1.3B. Two ranks that share a card of 12 GB have room for them.
FEW_FULL_BLOCKS = {
    "flux": {"num_layers": 1, "num_single_layers": 2},
    "qwen": {"num_layers": 2},
    "wan": {"num_layers": 3, "num_attention_heads": 12, "ffn_dim": 8960},
    "zimage": {"n_layers": 1, "n_refiner_layers": 1},
}
_SMOKE_TOKENS = {"frames": 1, "rows": 4, "columns": 4, "text": 8}
SIZES = {
    "reference": (REFERENCE, dict.fromkeys(MODELS, REFERENCE_TOKENS), torch.float32),
    "proportional": (PROPORTIONAL, PROPORTIONAL_TOKENS, torch.float32),
    "full": (FEW_FULL_BLOCKS, FULL_TOKENS, torch.bfloat16),
    "smoke": (REFERENCE, dict.fromkeys(MODELS, _SMOKE_TOKENS), torch.bfloat16),
}


def build_model(family, config):
    torch.manual_seed(0)
    model = MODELS[family](**config).eval()
    if model.device.type != "meta":
        randomise_zeros(model)
    return model


def forward_arguments(family, model, frames, rows, columns, text):
    torch.manual_seed(1)

    def noise(*shape):
        return torch.randn(*shape).to(model.device, model.dtype)

    timestep, config = noise(1).sigmoid(), model.config
    if family == "zimage":
        return {
            "x": [noise(16, 1, 2 * rows, 2 * columns)],
            "t": timestep,
            "cap_feats": [noise(text, config.cap_feat_dim)],
        }
    if family == "wan":
        latents = noise(1, 16, frames, 2 * rows, 2 * columns)
        return {
            "hidden_states": latents,
            "timestep": 1000 * timestep,
            "encoder_hidden_states": noise(1, text, config.text_dim),
        }
    arguments = {
        "hidden_states": noise(1, rows * columns, 64),
        "encoder_hidden_states": noise(1, text, config.joint_attention_dim),
        "timestep": timestep,
    }
    if family == "qwen":
        return {**arguments, "img_shapes": [[(1, rows, columns)]]}
    return {
        **arguments,
        "pooled_projections": noise(1, config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(rows), torch.arange(columns)).to(model.device),
        "txt_ids": torch.zeros(text, 3, dtype=torch.long, device=model.device),
    }


class Holder(diffusers.DiffusionPipeline):
    """A pipeline of nothing but a transformer. A call is one forward."""

    def __init__(self, transformer):
        self.register_modules(transformer=transformer)

    def __call__(self, **arguments):
        return self.transformer(**arguments)


def guided_pipeline(family, model):
    if family == "wan":
        scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
        pipe = diffusers.WanPipeline(None, None, None, scheduler, model)
    else:
        pipe = diffusers.QwenImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), None, None, None, model)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def guided_arguments(family, model, frames, rows, columns, text):
    """Two guided steps, from embeddings to latents."""
    embeddings = forward_arguments(family, model, frames, rows, columns, text)["encoder_hidden_states"]
    return {
        "prompt_embeds": embeddings,
        "negative_prompt_embeds": embeddings.flip(2),
        "height": 16 * rows,
        "width": 16 * columns,
        "num_inference_steps": 2,
        "output_type": "latent",
        **({"num_frames": 4 * frames - 3} if family == "wan" else {}),
    }
