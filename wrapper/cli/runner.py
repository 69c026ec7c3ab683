"""A pipeline on this rank, set up and called as the options say."""

import time
import warnings
from argparse import Namespace
from dataclasses import asdict

import diffusers
import numpy as np
import torch
import transformers
from diffusers.models.attention_dispatch import AttentionBackendName

import wrapper

from ..errors import UsageError
from ..runtime.adapter import denoisers_of, stepping_models_of
from ..runtime.hooks import Call
from ..sdxl.sdxl_xfuser import parallelize_unet
from .media import read_inputs
from .outline import Outline
from .prompts import Prompt


class Runner:
    pipe: diffusers.DiffusionPipeline

    def __init__(self, options: Namespace, prompts: list[Prompt]) -> None:
        backends = [backend.value for backend in AttentionBackendName]
        if options.attention_backend not in (None, *backends):
            raise UsageError(f"--attention_backend {options.attention_backend} is not one of {', '.join(backends)}.")
        self.options, self.outline, self.inputs = options, Outline.of(options, prompts), read_inputs(options)
        self.degrees = self.outline.degrees(options)
        self.world = wrapper.initialize(**asdict(self.degrees), timeout=options.timeout, exchange=options.exchange)
        self.say(f"Layout: {self.degrees}{'' if options.degrees else ' (chosen; `dit-wrapper plan` lists the others)'}")
        for library in (diffusers, transformers):
            library.utils.logging.disable_progress_bar()

    def say(self, text: str) -> None:
        if self.world.rank == 0:
            print(text, flush=True)

    def load(self, sharded: bool) -> None:
        """Load the pipeline, with everything that does not depend on the layout."""
        options, device = self.options, self.world.device
        pipeline_class, dtype, parts = type(self.outline.pipe), getattr(torch, options.dtype), {}
        warnings.filterwarnings("ignore", "`torch_dtype`")  # The oldest diffusers that we support ignores `dtype`.
        if options.controlnet:
            parts["controlnet"] = diffusers.AutoModel.from_pretrained(options.controlnet, torch_dtype=dtype)
        if sharded:
            pipe = wrapper.load_pipeline(options.model, dtype=dtype, pipeline_class=pipeline_class, **parts)
        else:
            pipe = pipeline_class.from_pretrained(options.model, torch_dtype=dtype, **parts)
        self.pipe = pipe
        pipe.set_progress_bar_config(disable=True)
        adapters = {f"lora_{index}": source for index, source in enumerate(options.lora or ())}
        for name, source in adapters.items():
            pipe.load_lora_weights(source, adapter_name=name)
            if not any(name in names for names in pipe.get_list_adapters().values()):
                raise UsageError(f"--lora {source} has no weights for {pipeline_class.__name__}. Leave it out.")
        if adapters:
            pipe.set_adapters(list(adapters), options.lora_scale)
        if options.flow_shift is not None:
            self._shift_flow(options.flow_shift)
        for name in ("enable_tiling", "enable_slicing"):
            if getattr(options, name):
                getattr(pipe.vae, name)()
        if options.attention_backend:
            for model in stepping_models_of(pipe):
                model.set_attention_backend(options.attention_backend)
        if options.offload == "group":
            # With streams, each rank would keep a pinned copy of all weights in the host's memory.
            streams = {"use_stream": True, "low_cpu_mem_usage": True} if device.type == "cuda" else {}
            pipe.enable_group_offload(device, offload_type="leaf_level", **streams)
        elif options.offload:
            getattr(pipe, f"enable_{options.offload}_cpu_offload")(device=device)
        elif not sharded:
            pipe.to(device)
        if options.cache:
            wrapper.enable_cache(pipe, options.cache)

    def compile(self) -> None:
        if self.options.use_torch_compile:
            for model in denoisers_of(self.pipe):
                model.compile_repeated_blocks()

    def divide(self) -> None:
        options, pipe = self.options, self.pipe
        if options.unet_mode:
            warmup = {"warmup_steps": options.unet_warmup_steps} if options.unet_warmup_steps else {}
            parallelize_unet(pipe, options.unet_mode, **warmup)
        else:
            wrapper.parallelize(pipe)
        if options.use_parallel_vae:
            wrapper.parallelize_vae(pipe)
        if options.shard_dit:
            wrapper.shard_weights(pipe, text_encoders=True)
        if options.use_fp8_comms:
            wrapper.enable_fp8_transfers(pipe)

    def call(self, prompt: Prompt, callback: Call | None = None) -> tuple[np.ndarray, float]:
        """Pixels (results, [frames,] rows, columns, channels) from 0 to 1, and the seconds that they took."""
        texts = {name: text for name, text in prompt._asdict().items() if isinstance(text, str)}
        arguments = {**self.outline.arguments, **self.inputs, **texts, "callback_on_step_end": callback}
        torch.manual_seed(prompt.seed)  # A few pipelines draw from the global state even with a generator.
        start = time.perf_counter()
        pixels = self.pipe(**arguments, generator=torch.Generator().manual_seed(prompt.seed), output_type="np")[0]
        if not np.isfinite(pixels).all():
            raise UsageError(f"The result for {prompt.prompt!r:.80} is not finite. Try a wider --dtype.")
        return np.asarray(pixels), time.perf_counter() - start

    def _shift_flow(self, shift: float) -> None:
        config = self.pipe.scheduler.config
        names = [name for name in ("flow_shift", "shift") if name in config and not config.get("use_dynamic_shifting")]
        if not names:
            raise UsageError(f"This model's {type(self.pipe.scheduler).__name__} takes no --flow_shift. Leave it out.")
        self.pipe.scheduler = self.pipe.scheduler.from_config({**config, names[0]: shift, "_use_default_values": []})
