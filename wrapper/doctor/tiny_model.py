"""A FLUX with a few megabytes of seeded random weights, and a guided call of it."""

import diffusers
import torch
import transformers
from torch import Tensor

from ..loading.pipelines import hide_progress_bars

_SIDE = 96  # of the picture. Its 36 tokens and the prompt's 13 do not divide evenly among most counts of ranks.
_TEXT_WIDTH = 64


def tiny_pipeline(dtype: torch.dtype) -> diffusers.FluxPipeline:
    """On the CPU, with the same weights each time."""
    torch.manual_seed(0)
    words = {"vocab_size": 384, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0}
    clip = {"hidden_size": _TEXT_WIDTH, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    t5 = {"vocab_size": 384, "d_model": _TEXT_WIDTH, "d_kv": 32, "d_ff": 2048, "num_layers": 4, "num_heads": 2}
    tokenizer = transformers.ByT5Tokenizer(model_max_length=77)  # It has no file.
    pipe = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(8,) * 4,
            norm_num_groups=2,
            shift_factor=0.0,
        ).eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip, **words)).eval(),
        tokenizer=tokenizer,
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5)).eval(),
        tokenizer_2=tokenizer,
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_layers=3,
            num_single_layers=6,
            attention_head_dim=32,
            num_attention_heads=4,
            joint_attention_dim=_TEXT_WIDTH,
            pooled_projection_dim=_TEXT_WIDTH,
            axes_dims_rope=(8, 12, 12),
        ).eval(),
    )
    hide_progress_bars(pipe)
    return pipe.to(dtype=dtype)


def picture_from(pipe: diffusers.FluxPipeline) -> Tensor:
    """From the same noise in every dtype."""
    noise = torch.randn(1, (_SIDE // 16) ** 2, 16, generator=torch.Generator().manual_seed(0))
    output = pipe(
        "A fox",
        negative_prompt="dull",
        true_cfg_scale=3.0,
        height=_SIDE,
        width=_SIDE,
        num_inference_steps=2,
        max_sequence_length=13,
        latents=noise,
        output_type="pt",
    )
    return output.images.float().cpu()
