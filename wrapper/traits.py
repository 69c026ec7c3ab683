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

# These give the denoiser their picture in further channels, which only some checkpoints have.
WITH_CHANNELS_FOR_A_PICTURE = ("CogVideoXImageToVideo", "SkyReelsV2ImageToVideo", "WanImageToVideo")

# With `output_type="pt"`, these give what "np" would, with the channels before the rows.
_GIVING_TENSORS = ("Chroma", "CogVideoX", "Flux", "Mochi", "QwenImage", "StableDiffusionXL", "Wan", "ZImage")


def gives_tensors(pipeline: str) -> bool:
    return pipeline.startswith(_GIVING_TENSORS) and "Layered" not in pipeline


def frame_rate_of(denoiser: str, config: Mapping[str, Any]) -> int | None:
    """For the name of a denoiser's class, and its configuration."""
    if denoiser.startswith("Wan"):
        return 30 if "Animate" in denoiser else 24 if config.get("out_channels") == 48 else 16  # 48 are TI2V 5B's.
    if denoiser.startswith("CogVideoX") and config.get("patch_size_t"):  # Version 1.5.
        return 16
    return next((rate for start, rate in _FRAME_RATES.items() if denoiser.startswith(start)), None)
