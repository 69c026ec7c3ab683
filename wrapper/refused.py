"""Models and processors that are not divided, each with the reason."""

_LINEAR_ATTENTION = "its linear attention and its convolutions mix tokens outside any attention function"
_FLEX_ATTENTION = "it attends through flex attention, with a mask over whole blocks of tokens"
_NOT_PICTURES = "it makes neither images nor video, and its sequences are too short to gain"
_MOVING_UNET = "its layers for time regroup the rows of all frames, which bands would cut"
_SMALL = "it is too small to gain, and has layers that are not known to work on a part of a map"

REASONS = {
    "SanaTransformer2DModel": _LINEAR_ATTENTION,
    "SanaVideoTransformer3DModel": _LINEAR_ATTENTION,
    "SanaWMTransformer3DModel": "a recurrence over its frames mixes tokens outside attention",
    "NucleusMoEImageTransformer2DModel": "its experts choose among all tokens, of which a rank has only some",
    "LatteTransformer3DModel": "its blocks attend over space and over time in turn",
    "AnyFlowFARTransformer3DModel": _FLEX_ATTENTION,
    "Kandinsky6SRTransformer3DModel": _FLEX_ATTENTION,
    "WanAnimate2Transformer3DModel": _FLEX_ATTENTION,
    "GlmImageTransformer2DModel": "its processor adds a square bias, and keeps keys, made from the tokens that it sees",
    "LuminaNextDiT2DModel": "its processor scales attention by the number of tokens that it sees",
    "MotifVideoTransformer3DModel": "its last blocks take the video where the others take the text",
    "KandinskyS2VTransformer3DModel": "its tokens attend to the audio frame by frame, by their place in the whole",
    **dict.fromkeys(("UNetMotionModel", "UNet3DConditionModel", "UNetSpatioTemporalConditionModel"), _MOVING_UNET),
    "UniDiffuserModel": _SMALL,
    "I2VGenXLUNet": _MOVING_UNET,
    "Kandinsky3UNet": "its transposed convolutions and conditional norms have no rules for bands",
    **dict.fromkeys(("UNet2DModel", "UVit2DModel", "Transformer2DModel", "UNetControlNetXSModel"), _SMALL),
    **dict.fromkeys(
        (
            "AceStepTransformer1DModel", "AudioLDM2UNet2DConditionModel", "LongCatAudioDiTTransformer",
            "MiniMaxMusic3Transformer1DModel", "RFD4ProteinaTransformer", "StableAudio3DiTModel", "StableAudioDiTModel",
            "UNet1DModel",
        ),
        _NOT_PICTURES,
    ),
}  # fmt: skip

# For a plan's `refused_processors`. These cut the batch themselves, and attend in only a part of it.
_NO_PAG = "Perturbed-attention guidance is not supported. Use the pipeline without PAG."
PAG_PROCESSORS = {
    f"PAG{guidance}{kind}AttnProcessor2_0": _NO_PAG
    for guidance in ("", "CFG")
    for kind in ("IdentitySelf", "Joint", "Hunyuan")
}
