"""What a result says of how it was made, and the fingerprint by which a run knows that it has been made."""

import hashlib
import json
import os
import re
from argparse import Namespace
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..degrees import Degrees
from ..errors import UsageError
from .prompts import Prompt

# The flags that change a result by more than rounding. Results are found again by these, so the list may only grow,
# and a new flag must be None or false unless it is given.
_DECISIVE = (
    "model", "height", "width", "num_frames", "num_inference_steps", "max_sequence_length", "guidance_scale",
    "guidance_scale_2", "true_cfg_scale", "flow_shift", "resize_input_images", "pipeline", "pipeline_arguments",
    "controlnet", "lora", "lora_scale", "dtype", "fps", "enable_tiling", "attention_backend", "cache_method",
    "use_fp8_comms", "unet_mode", "unet_warmup_steps",
)  # fmt: skip


class Records:
    def __init__(self, options: Namespace, degrees: Degrees) -> None:
        self.folder = Path(options.output_directory)
        self.folder.mkdir(parents=True, exist_ok=True)
        if not os.access(self.folder, os.W_OK):
            raise UsageError(f"{self.folder} cannot be written to. Give another --output_directory.")
        flags = {name: getattr(options, name) for name in _DECISIVE}
        flags["cache_config"] = options.cache and asdict(options.cache)
        flags["input"] = [f"{name}={file}" for name, files in options.inputs.items() for file in files] or None
        self.flags = {name: value for name, value in flags.items() if value is not None and value is not False}
        files = [file for files in options.inputs.values() for file in files]
        files += [source for source in options.lora or () if Path(source).is_file()]
        self.context = {
            "format": 1,
            "files": {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files},
            "layout": asdict(degrees),
            "versions": {name: version(name) for name in ("dit-wrapper", "diffusers", "torch")},
        }
        self._shared = json.dumps([self.flags, self.context["files"]], sort_keys=True)

    def record(self, prompt: Prompt) -> dict[str, Any]:
        own = {name: value for name, value in prompt._asdict().items() if value is not None}
        return {"flags": own | self.flags, **self.context}

    def fingerprint(self, prompt: Prompt) -> str:
        return hashlib.sha256((self._shared + json.dumps(prompt)).encode()).hexdigest()[:16]

    def finished(self) -> set[str]:
        """The fingerprints of the results in the folder."""
        matches = (re.fullmatch(r"\d+-([0-9a-f]{16})\.(png|mp4)", name) for name in os.listdir(self.folder))
        return {match[1] for match in matches if match}
