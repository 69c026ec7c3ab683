"""P-Image-OSS, which has MiniMax-H3's transformer and a VAE of its own."""

from diffusers import AutoencoderKLPImageOSS

from ..memory.vae import register_token_decoder
from . import minimax_h3

register_token_decoder(AutoencoderKLPImageOSS, minimax_h3.DECODER_PLAN)
