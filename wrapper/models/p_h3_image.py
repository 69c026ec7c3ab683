"""P-H3-Image, which has MiniMax-H3's transformer and a VAE of its own."""

from diffusers import AutoencoderKLPH3Image

from ..memory.vae import register_token_decoder
from . import minimax_h3

register_token_decoder(AutoencoderKLPH3Image, minimax_h3.DECODER_PLAN)
