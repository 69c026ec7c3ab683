"""What is so of particular models and pipelines, and stands in no configuration file. Nothing here needs torch.

Each table lists the starts of diffusers' class names.
"""

from collections.abc import Mapping
from typing import Any

# By denoiser. Their publishers run the VAE in fp32, whatever the dtype of the rest.
WITH_FP32_VAE = ("Wan", "SkyReelsV2", "Helios", "ChronoEdit")

# By denoiser: the frames a second that it was trained on.
_FRAME_RATES = {
    "Allegro": 15, "CogVideoX": 8, "ConsisID": 8, "EasyAnimate": 8, "Helios": 24, "HunyuanVideoFramepack": 30,
    "HunyuanVideo": 24, "Kandinsky5": 24, "LTXVideo": 24, "Mochi": 30, "MotifVideo": 24, "SkyReelsV2": 24,
}  # fmt: skip

# Given no size, these pipelines keep the shape of their input. The others would stretch it to their default.
SIZED_BY_THEIR_INPUT = (
    "BriaFibo", "Cosmos3", "Flux2", "GlmImage", "JoyImage", "Kandinsky5I2I", "MiniMaxH3", "QwenImage21",
    "QwenImageEdit", "StableDiffusionControlNet", "StableDiffusionXLControlNet", "ZImageImg2Img", "ZImageInpaint",
    "ZImageOmni",
)  # fmt: skip

# These take several pictures for a batch, and not for references, as every pipeline with a `strength` does.
TAKING_ONE_PICTURE = (
    "FluxKontext", "JoyImageEditPipeline", "LongCatImageEdit", "QwenImageEditPipeline", "QwenImageEditModular",
    "QwenImageLayered",
)  # fmt: skip

# For a pipeline that has no place for a part of some checkpoints: the module and name of ours that has.
FULLER_PIPELINES = {"WanVideoToVideoPipeline": ("wan.video_to_video", "WanExpertsVideoToVideoPipeline")}

# For a pipeline: the same for one of ours that takes further inputs.
FURTHER_PIPELINES = {"WanImageToVideoPipeline": ("wan.video_to_video", "WanImageAndVideoToVideoPipeline")}

# A part of the name of each pipeline whose video begins with the picture that it is given.
_STARTING_FROM_A_PICTURE = ("ImageToVideo", "Image2Video", "I2V", "ImageAndVideoToVideo")

# These keep the frames of a `video` where its `mask` is black, and so can go on from several.
KEEPING_MASKED_FRAMES = ("WanVACE",)

# By denoiser.
WITH_FRAMES_BEFORE_CHANNELS = ("CogVideoX", "ConsisID")

# Their tokens are those of several pictures, one after the other.
STACKING_PICTURES = ("QwenImageLayered",)

# These give the denoiser their picture in further channels, which only some checkpoints have.
WITH_CHANNELS_FOR_A_PICTURE = ("CogVideoXImageToVideo", "SkyReelsV2ImageToVideo", "WanImage")

# With `output_type="pt"`, these give what "np" would, with the channels before the rows.
_GIVING_TENSORS = ("Chroma", "CogVideoX", "Flux", "Mochi", "QwenImage", "StableDiffusionXL", "Wan", "ZImage")


# A model whose shared files have the names of another's, for which diffusers has a converter.
NAMED_LIKE = {"AutoencoderKLQwenImage": "AutoencoderKLWan"}

# Trainers mark a scheduler's settings with a tensor of such a name, and diffusers would give noise without a word.
SCHEDULER_MARKS: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True},
}

# A pattern for the tensors in shared files that no pipeline reads, if its model has no place for them.
INERT_TENSORS = "|".join(
    [
        r"(position_ids|logit_scale|text_projection(\.weight)?|spiece_model|tekken_model)$",  # of text encoders
        r"(^|\.)(lm_head|output)\.weight$",  # a language model's head
        r"^cond_stage_model\.model\.transformer\.resblocks\.23\.",  # Stable Diffusion 2 stops before its last layer.
        r"(^|\.)norm_final\.weight$",  # Z-Image's own code never calls it.
        r"(^|\.)model_ema\.|(^|\.)loss\.",  # of training
        r"^(\w*(alphas_cumprod|betas|posterior_|logvar)\w*|(denoiser|model_sampling)\.sigmas|edm_mean|edm_std)$",
        f"^({'|'.join(SCHEDULER_MARKS)})$",
    ]
)

# The parts of a text encoder that read pictures.
VISION_TOWERS = frozenset({"visual", "vision_tower", "multi_modal_projector"})


# For a part of a pipeline's name, the input without which it makes nothing.
NEEDED_INPUTS = {
    "ImageToVideo": "image", "Img2Img": "image", "Inpaint": "image", "FluxFill": "image", "QwenImageEdit": "image",
    "VideoToVideo": "video",
}  # fmt: skip


def ignored_inputs(pipeline: str, config: Mapping[str, Any]) -> tuple[str, ...]:
    """Those that a pipeline takes and prepares, and then leaves out for this checkpoint."""
    return ("last_image",) if pipeline.startswith("WanImage") and config.get("expand_timesteps") else ()


def can_go_on_from_frames(pipeline: str) -> bool:
    return pipeline.startswith(KEEPING_MASKED_FRAMES) or any(part in pipeline for part in _STARTING_FROM_A_PICTURE)


def gives_tensors(pipeline: str) -> bool:
    return pipeline.startswith(_GIVING_TENSORS) and "Layered" not in pipeline


def frame_rate_of(denoiser: str, config: Mapping[str, Any]) -> int | None:
    """For the name of a denoiser's class, and its configuration."""
    if denoiser.startswith("Wan"):
        return 30 if "Animate" in denoiser else 24 if config.get("out_channels") == 48 else 16  # 48 are TI2V 5B's.
    if denoiser.startswith("CogVideoX") and config.get("patch_size_t"):  # Version 1.5.
        return 16
    return next((rate for start, rate in _FRAME_RATES.items() if denoiser.startswith(start)), None)
