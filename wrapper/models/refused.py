"""Models that a plan cannot divide exactly, each with the reason."""

_LINEAR_ATTENTION = "its linear attention and its convolutions mix tokens outside any attention function"
_FLEX_ATTENTION = "it attends through flex attention, with a mask over whole blocks of tokens"

REASONS = {
    "SanaTransformer2DModel": _LINEAR_ATTENTION,
    "SanaVideoTransformer3DModel": _LINEAR_ATTENTION,
    "SanaWMTransformer3DModel": "a recurrence over its frames mixes tokens outside attention",
    "NucleusMoEImageTransformer2DModel": "its experts choose among all tokens, of which a rank has only some",
    "LatteTransformer3DModel": "its blocks attend over space and over time in turn",
    "AnyFlowFARTransformer3DModel": _FLEX_ATTENTION,
    "Kandinsky6SRTransformer3DModel": _FLEX_ATTENTION,
    "WanAnimate2Transformer3DModel": _FLEX_ATTENTION,
}
