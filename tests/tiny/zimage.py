import diffusers
from transformers import Siglip2ImageProcessorPil, Siglip2VisionConfig, Siglip2VisionModel

from tests.tiny import parts
from tests.tiny.parts import HEAD_DIM, WIDTH, Case, half_mask, other_picture, picture


def z_image(heads=4, controlnet=None, omni=False):
    shape = {"dim": heads * HEAD_DIM, "n_heads": heads, "n_kv_heads": heads, "n_refiner_layers": 2}
    components = {
        "transformer": diffusers.ZImageTransformer2DModel(
            **shape,
            in_channels=4,
            n_layers=2,
            cap_feat_dim=WIDTH,
            siglip_feat_dim=8 if omni else None,
            axes_dims=[2, 2, 4],
            axes_lens=[640, 64, 64],
        ),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        "vae": parts.image_vae(),
        "text_encoder": parts.qwen3_encoder(),
        "tokenizer": parts.tokenizer(),
    }
    if controlnet is not None:
        places = {"control_layers_places": [0, 1], "control_refiner_layers_places": [0, 1], "control_in_dim": 4}
        components["controlnet"] = diffusers.ZImageControlNetModel(**shape, **places | controlnet)
    if omni:
        vision = Siglip2VisionConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, patch_size=8, num_patches=16
        )
        components["vae"].bfloat16()  # The Omni pipeline always hands it bf16.
        components["siglip"] = Siglip2VisionModel(vision)
        components["siglip_processor"] = Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    return components


# The model pads captions to multiples of 32. These two pad to different lengths, so a guided step has a mask.
_TEXT = {
    "prompt": "a cat that sleeps in the sun on a warm stone wall",
    "negative_prompt": "dull",
    "max_sequence_length": 80,
}
_IMAGES = {**_TEXT, "image": picture, "mask_image": half_mask, "control_image": other_picture, "strength": 1.0}


def _controlnet(pipeline_class, **controlnet):
    return Case(pipeline_class, z_image, _IMAGES, {"controlnet": controlnet})


CASES = {
    "zimage": Case("ZImagePipeline", z_image, _TEXT),
    "zimage-img2img": Case("ZImageImg2ImgPipeline", z_image, _IMAGES),
    "zimage-inpaint": Case("ZImageInpaintPipeline", z_image, _IMAGES),
    "zimage-omni": Case("ZImageOmniPipeline", z_image, {**_TEXT, "image": [picture(64, 80)]}, {"omni": True}),
    "zimage-controlnet": _controlnet("ZImageControlNetPipeline"),
    "zimage-controlnet-layers": _controlnet("ZImageControlNetPipeline", add_control_noise_refiner="control_layers"),
    "zimage-controlnet-inpaint": _controlnet(
        "ZImageControlNetInpaintPipeline", add_control_noise_refiner="control_noise_refiner", control_in_dim=9
    ),
}
