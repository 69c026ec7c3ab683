import diffusers
from transformers import CLIPImageProcessorPil, CLIPVisionConfig, CLIPVisionModel, UMT5Config, UMT5EncoderModel

from tests.tiny import parts
from tests.tiny.parts import HEAD_DIM, WIDTH, Case, half_mask, other_picture, picture


def wan(heads=4, model=diffusers.WanTransformer3DModel, experts=("transformer",), pipeline=None, **transformer):
    shape = {
        "num_attention_heads": heads,
        "attention_head_dim": HEAD_DIM,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": WIDTH,
        "freq_dim": 16,
        "ffn_dim": 32,
        "num_layers": 2,
        "rope_max_seq_len": 64,
    }
    components = {
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        "vae": diffusers.AutoencoderKLWan(**parts.VIDEO_VAE),
        "text_encoder": parts.t5_encoder(UMT5Config, UMT5EncoderModel),
        "tokenizer": parts.tokenizer(),
    }
    if "image_dim" in transformer:  # 5 image tokens
        vision = CLIPVisionConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
        )
        components["image_encoder"] = CLIPVisionModel(vision)
        components["image_processor"] = CLIPImageProcessorPil(size=8, crop_size=8)
        shape["added_kv_proj_dim"] = heads * HEAD_DIM
    return {**components, **{name: model(**shape | transformer) for name in experts}, **(pipeline or {})}


def _video(height, width):
    return [picture(height, width, seed) for seed in range(5)]


_TEXT = {"prompt": "a cat", "negative_prompt": "dull", "max_sequence_length": 7, "num_frames": 9, "guidance_scale": 4.0}
# With image context, the model takes the last 512 tokens for the text.
_IMAGE = {**_TEXT, "image": picture, "max_sequence_length": 512, "num_frames": 5}
_I2V = {"in_channels": 12, "image_dim": 8}
_VACE = {
    **_TEXT,
    "num_frames": 5,
    "video": _video,
    "mask": lambda **size: [half_mask(**size)] * 5,
    "reference_images": [other_picture(32, 32)],
}
_ANIMATE = {
    **_IMAGE,
    "pose_video": _video,
    "face_video": _video(16, 16),
    "segment_frame_length": 5,
}
_ANIMATE_MODEL = {
    **_I2V,
    "model": diffusers.WanAnimateTransformer3DModel,
    "latent_channels": 4,
    "motion_encoder_channel_sizes": {"4": 4, "8": 4, "16": 4},
    "motion_encoder_size": 16,
    "motion_style_dim": 8,
    "motion_dim": 4,
    "motion_encoder_dim": 8,
    "face_encoder_hidden_dim": 8,
    "face_encoder_num_heads": 2,
    "inject_face_latents_blocks": 1,
}
_TI2V = {"pipeline": {"expand_timesteps": True}}

CASES = {
    "wan": Case("WanPipeline", wan, _TEXT),
    "wan-two-experts": Case(
        "WanPipeline",
        wan,
        {**_TEXT, "num_inference_steps": 4, "guidance_scale_2": 2.0},
        {"experts": ("transformer", "transformer_2"), "pipeline": {"boundary_ratio": 0.6}},
    ),
    "wan-second-expert": Case(
        "WanPipeline", wan, _TEXT, {"experts": ("transformer_2",), "pipeline": {"boundary_ratio": 1.0}}
    ),
    "wan-ti2v": Case("WanPipeline", wan, _TEXT, _TI2V),
    "wan-ti2v-image": Case("WanImageToVideoPipeline", wan, {**_TEXT, "image": picture}, _TI2V),
    "wan-i2v": Case("WanImageToVideoPipeline", wan, _IMAGE, _I2V),
    "wan-i2v-two-experts": Case(
        "WanImageToVideoPipeline",
        wan,
        {**_TEXT, "image": picture, "num_inference_steps": 4},
        {"in_channels": 12, "experts": ("transformer", "transformer_2"), "pipeline": {"boundary_ratio": 0.9}},
    ),
    "wan-first-last": Case(
        "WanImageToVideoPipeline",
        wan,
        {**_IMAGE, "last_image": other_picture},
        {**_I2V, "pos_embed_seq_len": 10},
    ),
    "wan-v2v": Case("WanVideoToVideoPipeline", wan, {**_TEXT, "video": _video, "strength": 1.0}),
    "wan-vace": Case(
        "WanVACEPipeline",
        wan,
        _VACE,
        {"model": diffusers.WanVACETransformer3DModel, "vace_layers": [0, 1], "vace_in_channels": 8 + 64},
    ),
    "wan-animate": Case("WanAnimatePipeline", wan, _ANIMATE, _ANIMATE_MODEL),
}
