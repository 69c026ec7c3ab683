"""What is loaded, and how it runs. Nothing here needs torch."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from ..aliases import MODELS, RECIPES, resolve_model
from ..costs import EXCHANGES, Exchange
from ..degrees import LARGEST_SHARE, Degrees
from ..errors import UsageError
from ..hub import commit_of, is_file
from ..memory.choice import read_limit
from ..pool.launch import Nodes
from ..processes import is_rank
from .declarations import COUNT, NATURAL, PORT, SECONDS, Range, declarations_of, declaring

_OFFLOADING = {f"enable_{kind}_cpu_offload": kind for kind in ("model", "sequential", "group")}
_TORCHRUNS_PORT = 29500

_model = declaring("the model", is_decisive=True)
_part = declaring("the model", is_decisive=True, is_part=True, metavar="WEIGHTS")
_ranks = declaring("ranks (unless given, all GPUs in the layout that is fastest on them)")
_memory = declaring("memory")
_speed = declaring("speed")
_approximation = declaring("approximations", is_decisive=True)


def _size(word: str) -> str:
    read_limit(word)
    return word


@dataclass(frozen=True)
class EngineConfig:
    model: str = _model(None, f"a hub id, a folder, a single file, or one of {', '.join([*MODELS, *RECIPES])}")
    pipeline: str | None = _model(None, "diffusers' class, in place of the one that suits the inputs", metavar="CLASS")
    transformer: str | None = _part(None, "a file, a folder or a hub id, in place of the model's own")
    transformer_2: str | None = _part(None, "the same for a second expert")
    text_encoder: str | None = _part(None, "the same for the first text encoder")
    text_encoder_2: str | None = _part(None, "and for the second, such as FLUX's T5")
    text_encoder_3: str | None = _part(None, "and for the third")
    text_encoder_4: str | None = _part(None, "and for the fourth")
    vae: str | None = _part(None, "and for the VAE")
    variant: str | None = _model(None, "of the weights, such as fp16", metavar="NAME")
    revision: str | None = _model(None, "a branch, tag or commit of the model on the hub", metavar="NAME")
    model_config: str | None = _model(
        None, "for a single file: the hub id or folder with its configuration (diffusers' guess)", metavar="MODEL"
    )
    plan: str | None = _model(None, "a Python file that defines PLAN, for a model that has none", metavar="FILE")
    controlnet: str | None = _part(None, "a hub id or a folder")
    dtype: str = _model("bfloat16", "of the weights", choices=("bfloat16", "float16", "float32"))

    ulysses_degree: int | None = _ranks(None, "ranks that divide the tokens, and trade them for heads", limit=COUNT)
    ring_degree: int | None = _ranks(None, "ranks that divide the tokens, and pass keys and values on", limit=COUNT)
    cfg_degree: int | None = _ranks(
        None, "2 runs the branches of guidance side by side", limit=COUNT, shortcuts={"use_cfg_parallel": 2}
    )
    data_parallel_degree: int | None = _ranks(None, "replicas, each of which makes its own results", limit=COUNT)
    shares: tuple[int, ...] = _ranks(
        (), "each rank's part of the tokens, such as 2 1 (by the cards' speeds)", limit=Range(int, 1, LARGEST_SHARE)
    )
    nproc_per_node: int | None = _ranks(None, "ranks on each machine", limit=COUNT)
    nnodes: int = _ranks(1, "machines, on each of which the same command runs", limit=COUNT)
    node_rank: int | None = _ranks(None, "this machine's number", limit=NATURAL)
    master_addr: str | None = _ranks(None, "the first machine's address", metavar="HOST")
    master_port: int = _ranks(_TORCHRUNS_PORT, "at which the machines meet", limit=PORT)
    timeout: float = _ranks(600, "of a wait for a rank", limit=SECONDS, metavar="SECONDS")

    memory_limit: str | None = _memory(
        None, "what a rank may take of its card, such as 20GB (what is free)", read=_size, metavar="SIZE"
    )
    use_parallel_vae: bool = _memory(False, "divide the VAE's work always, and not only where that is faster")
    enable_tiling: bool = _memory(False, "of the VAE", is_decisive=True)
    enable_slicing: bool = _memory(False, "of the VAE")
    shard_dit: bool = _memory(False, "shard the denoisers and text encoders", also=("shard_t5_encoder",))
    fully_shard_degree: int | None = _memory(None, "--shard_dit, if N is the number of ranks in a replica", limit=COUNT)
    offload: str | None = _memory(None, "keep weights in the host's memory", shortcuts=_OFFLOADING, has_own_flag=False)

    attention_backend: str | None = _speed(
        None, "by diffusers' name or xDiT's", read=str.lower, metavar="NAME", is_decisive=True
    )
    exchange: Exchange | None = _speed(
        None, "how attention's tensors travel, in place of the way that suits the link", choices=EXCHANGES
    )
    use_torch_compile: bool = _speed(False, "compile the blocks")

    quantize: str | None = _approximation(
        None,
        "the weights of the denoisers' blocks. The last two also multiply in 8 bits",
        choices=("fp8", "int8", "w8a8_fp8", "w8a8_int8"),
    )
    use_fp8_comms: bool = _approximation(False, "send queries, values and outputs as fp8")
    unet_mode: str | None = _approximation(
        None, "the second uses stale activations", choices=("full_sync", "corrected_async_gn")
    )
    unet_warmup_steps: int | None = _approximation(None, "exact steps before that (5)", limit=COUNT)

    verbose: bool = declaring("the screen")(False, "show other libraries' warnings, and the traceback of any error")
    # By the names of a request's settings, in place of the model's. They hold where the pipeline can use them.
    own_defaults: Mapping[str, Any] = field(default_factory=dict)
    expects_any_size: bool = False  # as a server does. Blocks are then compiled for all sizes at once.
    loader: Callable[[], Any] | None = None  # a pool's function that returns the pipeline, in place of `model`
    recorded_layout: tuple[Degrees, tuple[int, ...]] | None = None  # with its shares, for where none is given

    def __post_init__(self) -> None:
        _ = self.degrees, self.loader or self.single_file or self.source  # For their errors.
        denoisers = [self.single_file or "", self.transformer or "", self.transformer_2 or ""]
        is_gguf = any(file.endswith(".gguf") for file in denoisers)
        if self.is_sharded and self.offload:
            raise UsageError("Sharding and offloading cannot both hold the weights. Use one.", setting="offload")
        if self.is_sharded and (is_gguf or self.quantize):
            what = "A GGUF file" if is_gguf else "Quantised weights"
            raise UsageError(f"{what} cannot be sharded. Leave out --shard_dit.", setting="shard_dit")
        if self.quantize and is_gguf:
            raise UsageError("A GGUF file is quantised already. Leave out --quantize.", setting="quantize")
        if self.model_config and not self.single_file:
            raise UsageError(
                "--model_config is for a --model that is a single file.", setting="model_config", mentions=["model"]
            )
        if self.revision and Path(self.model_config or self.model).is_dir():
            raise UsageError("--revision is for a model on the hub.", setting="revision")
        if self.unet_warmup_steps and not self.unet_mode:
            raise UsageError(
                "--unet_warmup_steps needs --unet_mode.", setting="unet_warmup_steps", mentions=["unet_mode"]
            )
        if (self.node_rank or 0) >= self.nnodes:
            raise UsageError(
                f"--node_rank must be less than --nnodes {self.nnodes}.", setting="node_rank", mentions=["nnodes"]
            )
        if self.plan and not os.path.isfile(self.plan):
            raise UsageError(f"--plan needs a file, and there is none at {self.plan!r}.", setting="plan")

    @property
    def single_file(self) -> str | None:
        return self.model if is_file(self.model) else None

    @property
    def replacements(self) -> dict[str, str]:
        """For each component that a flag replaces."""
        names = (name for name, declared in declarations_of(EngineConfig).items() if declared.is_part)
        return {name: source for name in names if (source := getattr(self, name))}

    @cached_property
    def source(self) -> str:
        """The folder or hub id that has the model or, for a single file, its configuration."""
        return resolve_model(self._name)[0]

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {**({} if self.loader else resolve_model(self._name)[1]), **self.own_defaults}

    @cached_property
    def _name(self) -> str:
        if not self.single_file:
            return self.model
        from ..loading.checkpoint import base_model_of

        return self.model_config or base_model_of(self.single_file)

    def commits(self) -> dict[str, str | None]:
        """Of the model and its other parts."""
        others = {source: commit_of(source) for source in filter(None, [self.single_file, *self.replacements.values()])}
        return others if self.loader else others | {self.source: commit_of(self.source, self.revision)}

    @property
    def is_sharded(self) -> bool:
        return self.shard_dit or (self.fully_shard_degree or 1) > 1

    @property
    def places_itself(self) -> bool:
        """Whether no flag says where the weights go."""
        return not (self.is_sharded or self.offload)

    @cached_property
    def degrees(self) -> Degrees | None:
        """None if they are to be chosen."""
        return Degrees.filling(self.rank_count, *self._given_degrees) if any(self._given_degrees) else None

    @cached_property
    def rank_count(self) -> int:
        """On all nodes. It is 0 if that is left to the cards, and there are none."""
        if is_rank():
            return int(os.environ["WORLD_SIZE"])
        if self.nproc_per_node:
            return self.nproc_per_node * self.nnodes
        if any(self._given_degrees):
            product = Degrees(*(degree or 1 for degree in self._given_degrees)).ranks
            return -(-product // self.nnodes) * self.nnodes
        from ..devices.current import card_count

        return card_count() * self.nnodes

    @property
    def nodes(self) -> Nodes | None:
        """None on one machine, and where torchrun has started the ranks."""
        if self.nnodes == 1 or is_rank():
            return None
        if self.node_rank is None or not self.master_addr:
            raise UsageError(
                "With --nnodes, give each node its --node_rank, and the first one's address as --master_addr."
            )
        return Nodes(self.nnodes, self.node_rank, self.master_addr, self.master_port)

    @property
    def _given_degrees(self) -> list[Any]:
        return [getattr(self, item.name) for item in fields(Degrees)]
