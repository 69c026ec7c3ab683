"""P-H3-Image, as P-Image-OSS is called up to diffusers 0.43."""

from diffusers import AutoencoderKLPH3Image

from ..memory.vae import register_token_decoder
from . import minimax_h3

register_token_decoder(AutoencoderKLPH3Image, minimax_h3.DECODER_PLAN)
