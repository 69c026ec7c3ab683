"""Real diffusers pipelines with tiny random weights. One token is 16 x 16 pixels in all of them."""

from tests.tiny import flux, more, others, qwen, unets, videos, wan, zimage

FAMILIES = {"flux": flux, "qwen": qwen, "wan": wan, "zimage": zimage}
# The first case of each family is its plain text-to-image or text-to-video pipeline, under the family's name.
CASES = {
    name: case for module in (*FAMILIES.values(), videos, unets, others, more) for name, case in module.CASES.items()
} | more.VARIANTS
