"""What the tiny pipelines of all families share."""

import inspect
import pickle
import string
from collections.abc import Callable
from dataclasses import dataclass, field

import diffusers
import numpy as np
import PIL.Image
import torch
from diffusers import AutoencoderKL
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3Model, T5Config, T5EncoderModel

from harness.ranks import untraced
from harness.tensors import randomise_zeros
from tests.tiny.copies import pickled

WIDTH = 16  # of text embeddings
HEAD_DIM = 8


@dataclass
class Case:
    """A pipeline and a call of it. `arguments` may hold functions of (height, width), which are called for each run."""

    pipeline: str | type  # By name where it can be, because an older diffusers lacks some.
    components: Callable[..., dict]
    arguments: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    _pickles: dict = field(default_factory=dict, init=False)

    @property
    def pipeline_class(self):
        return getattr(diffusers, self.pipeline) if isinstance(self.pipeline, str) else self.pipeline

    def build(self, **settings):
        """A new pipeline with the same weights every time. The global random state is left alone."""
        if (key := pickle.dumps(settings)) not in self._pickles:
            with untraced():
                self._pickles[key] = pickled(self._construct(settings))
        return pickle.loads(self._pickles[key])

    def _construct(self, settings):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            components = self.components(**{**self.settings, **settings})
            parameters = inspect.signature(self.pipeline_class.__init__).parameters
            required = {
                name: None for name, item in parameters.items() if item.default is item.empty and name != "self"
            }
            pipe = self.pipeline_class(
                **required | {name: components[name] for name in components if name in parameters}
            )
            for component in pipe.components.values():
                if isinstance(component, torch.nn.Module):
                    randomise_zeros(component.eval())
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def call_arguments(self, pipe, grid=(5, 3), seed=1, **changes):
        """Fresh arguments for a call at `grid` tokens, less any default that this pipeline does not take."""
        size = {"height": 16 * grid[0], "width": 16 * grid[1]}
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        defaults = {**size, "num_inference_steps": 2, "output_type": "latent", "generator": generator, **self.arguments}
        accepted = inspect.signature(self.pipeline_class.__call__).parameters
        arguments = {
            name: value(**size) if callable(value) else value for name, value in defaults.items() if name in accepted
        }
        # Some pipelines change a list of prompts in place.
        return {
            name: list(value) if isinstance(value, list) else value for name, value in (arguments | changes).items()
        }


def picture(height, width, seed=0):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def other_picture(height, width):
    return picture(height, width, seed=1)


def half_mask(height, width):
    mask = np.zeros((height, width), dtype=np.uint8)
    mask[height // 2 :] = 255
    return PIL.Image.fromarray(mask)


def tokenizer():
    """One token for each character."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "</s>", "<unk>", *string.printable])}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>")),
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
        model_max_length=77,
        chat_template="{% for message in messages %}>{{ message['content'] }}{% endfor %}",
    )


def t5_encoder(config_class=T5Config, model_class=T5EncoderModel):
    return model_class(config_class(vocab_size=128, d_model=WIDTH, d_kv=8, d_ff=16, num_layers=1, num_heads=2))


CLIP = {
    "vocab_size": 128, "hidden_size": WIDTH, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0,
}  # fmt: skip
LANGUAGE_MODEL = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.5,
}


def qwen3_encoder():
    return Qwen3Model(Qwen3Config(**LANGUAGE_MODEL, head_dim=8))


IMAGE_VAE = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (4,) * 4,
    "layers_per_block": 1,
    "latent_channels": 4,
    "norm_num_groups": 2,
}
VIDEO_VAE = {
    "base_dim": 4,
    "z_dim": 4,
    "dim_mult": [1, 1, 1, 1],
    "num_res_blocks": 1,
    "latents_mean": [0.0] * 4,
    "latents_std": [1.0] * 4,
}


def image_vae(**changes):
    return AutoencoderKL(**IMAGE_VAE | changes, shift_factor=0.1, scaling_factor=1.5)
