"""The private parts of torch, diffusers and accelerate that the runtime touches. Look here first after an upgrade."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import transformers
from diffusers import DiffusionPipeline, ModularPipeline
from diffusers.guiders.guider_utils import BaseGuidance
from diffusers.hooks import ModelHook
from diffusers.hooks.group_offloading import _is_group_offload_enabled
from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from diffusers.modular_pipelines import BlockState, ComponentSpec, LoopSequentialPipelineBlocks, ModularPipelineBlocks
from torch import Tensor, nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir as default_compiler_cache
from torch.distributed.distributed_c10d import AllToAllOptions
from torch.distributed.distributed_c10d import _resolve_process_group as process_group_named
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "AllToAllOptions",
    "TorchDispatchMode",
    "default_compiler_cache",
    "process_group_named",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

convert_open_clip = single_file_utils.convert_open_clip_checkpoint
functional_collectives = torch.ops._c10d_functional
dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback  # None unless torch.compile is watching
without_tensor_subclasses = torch._C.DisableTorchFunctionSubclass

# Attributes of a module's instance.
COMPILED_CALL = "_compiled_call_impl"  # what `module.compile()` puts in front of the hooks and the forward
UNCOMPILED_CALL = "_call_impl"  # the method that runs the hooks and the forward
CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
LORA_SWITCHES = frozenset({"_active_adapter", "_disable_adapters"})  # of peft's layers

VAE_DECODE, VAE_ENCODE = "_decode", "_encode"  # the methods beneath slicing and the posterior

INTERRUPT = "_interrupt"  # of a pipeline, which users set to stop its loop

# The names of diffusers' hooks that only move weights.
OFFLOAD_HOOKS = frozenset({"group_offloading", "lazy_prefetch_group_offloading", "layer_execution_tracker"})


def collectives_started(group: dist.ProcessGroup) -> int:
    return group._get_sequence_number_for_group()  # type: ignore[attr-defined]


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own dictionary, which is many times quicker to read than `children()`."""
    return module._modules


def tensor_dictionaries(module: nn.Module) -> list[tuple[dict[str, Any], set[str]]]:
    """The module's own parameters and buffers, each with the names that a state dictionary leaves out."""
    return [(tensors, module._non_persistent_buffers_set) for tensors in (module._parameters, module._buffers)]


def version_of(tensor: Tensor) -> int:
    """It rises with each edit in place. A tensor that was made in inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version


def inner_tensor(weight: Tensor) -> Tensor:
    """The plain tensor that holds a quantised weight's numbers."""
    while hasattr(weight, "__tensor_flatten__"):
        weight = getattr(weight, weight.__tensor_flatten__()[0][0])
    return weight if type(weight) is Tensor else weight.as_subclass(Tensor)


def fp32_modules_of(model: Any, dtype: torch.dtype) -> list[str]:
    """The names of those that its loader keeps in fp32, when it is asked for `dtype`."""
    always = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    is_heeded = dtype == torch.float16 or not isinstance(model, transformers.PreTrainedModel)
    return [*always, *((is_heeded and model._keep_in_fp32_modules) or ())]


def rename_old_weights(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """Each of a checkpoint's names, by the one that a model of diffusers has for it today."""
    names = {name: name for name in stored}
    model._fix_state_dict_keys_on_load(names)
    return names


def converter_for(model_class: type, named_like: Mapping[str, str]) -> Any:
    """diffusers' function from the names of a model's original code to its own, if it has one."""
    names = (named_like.get(base.__name__, base.__name__) for base in model_class.__mro__)
    known = next((name for name in names if name in SINGLE_FILE_LOADABLE_CLASSES), None)
    return SINGLE_FILE_LOADABLE_CLASSES[known]["checkpoint_mapping_fn"] if known else None


def guess_base_model(tensors: Mapping[str, Tensor]) -> str | None:
    """diffusers takes whatever it does not know for Stable Diffusion 1."""
    kind = single_file_utils.infer_diffusers_model_type(tensors)
    if kind == "v1" and single_file_utils.CHECKPOINT_KEY_NAMES["v1"] not in tensors:
        return None
    return single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]["pretrained_model_name_or_path"]


def forget_overwritten_weights(model: nn.Module) -> None:
    """diffusers keeps those that a FLUX Control LoRA has replaced, and would put them back at a time of its own."""
    for name in ("_transformer_norm_layers", "_overwritten_params"):
        vars(model).pop(name, None)


def uncompiled(module: Any) -> Any:
    """The module inside what `torch.compile(module)` returned."""
    return getattr(module, "_orig_mod", module)


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def diffusers_hooks(module: nn.Module) -> Mapping[str, ModelHook]:
    registry = vars(module).get("_diffusers_hook")
    return {} if registry is None else registry.hooks


def forward_slots(module: nn.Module) -> list[tuple[object, str]]:
    """Each attribute that holds a stage of the module's forward, from the outermost.

    accelerate's and diffusers' hooks keep the forward that they wrap, and put it back when they are removed.
    """
    slots: list[tuple[object, str]] = [(module, "forward")]
    if "_old_forward" in vars(module):
        slots.append((module, "_old_forward"))
    if (registry := vars(module).get("_diffusers_hook")) is not None:
        for reference in reversed(registry._fn_refs):
            slots.append((reference, "forward" if reference.original_forward is None else "original_forward"))
    return slots


def torch_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


def global_torch_hooks() -> list[Any]:
    """Those that `torch.nn.modules.module.register_module_forward_hook` and its kin have put on every module."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [hook for kind in kinds for hook in getattr(nn.modules.module, f"_global_{kind}_hooks").values()]


def hooks_registered() -> int:
    """It rises whenever anything in this process registers one of torch's hooks."""
    return torch.utils.hooks.RemovableHandle.next_id


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What calling the module does, unless it is compiled."""
    return module._call_impl(*args, **kwargs)


def function_modes() -> list[torch.overrides.TorchFunctionMode]:
    """Those that are active on this thread, apart from the one behind `torch.set_default_device`."""
    if not torch._C._len_torch_function_stack():
        return []
    return [mode for mode in torch.overrides._get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]


def has_dispatch_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def has_library_hooks(module: nn.Module) -> bool:
    """accelerate's or diffusers', such as for offloading or a cache."""
    return "_hf_hook" in vars(module) or bool(diffusers_hooks(module))


def is_learning_to_prefetch(model: nn.Module) -> bool:
    """Group offloading with streams learns the order of the layers from the model's first forward."""
    return "lazy_prefetch_group_offloading" in diffusers_hooks(model)


def is_offloaded(model: nn.Module) -> bool:
    return _is_group_offload_enabled(model) or any(hasattr(module, "_hf_hook") for module in model.modules())


def execution_device(pipe: DiffusionPipeline) -> torch.device:
    return pipe._execution_device


def on_the_cpu(pipeline_class: type) -> type:
    """A subclass that makes its tensors on the CPU, wherever its models are."""
    return type(
        pipeline_class.__name__, (pipeline_class,), dict.fromkeys(("device", "_execution_device"), torch.device("cpu"))
    )


def looping_blocks(pipe: ModularPipeline) -> list[ModularPipelineBlocks]:
    """A modular pipeline's loops, and the blocks within them. Its public `blocks` would copy them all."""
    blocks = [pipe._blocks]
    for block in blocks:  # The list grows.
        blocks += block.sub_blocks.values()
    loops = [block for block in blocks if isinstance(block, LoopSequentialPipelineBlocks)]
    return [block for loop in loops for block in (loop, *loop.sub_blocks.values())]


def component_specs(pipe: ModularPipeline) -> Iterable[ComponentSpec]:
    """Its own. `get_component_spec` returns a copy."""
    return pipe._component_specs.values()


def branch_name(batch: BlockState) -> str:
    return getattr(batch, BaseGuidance._identifier_key)


def guider_switches(guider: BaseGuidance) -> tuple[bool, float, float]:
    return guider._enabled, guider._start, guider._stop


def offload_device(pipe: DiffusionPipeline) -> torch.device | None:
    """Where model or sequential offloading runs the pipeline, if either is on."""
    return getattr(pipe, "_offload_device", None)


def offload_again(pipe: DiffusionPipeline, device: torch.device) -> None:
    """Enable the kind of offloading that is on, for another device."""
    pipe._offload_gpu_id = device.index
    if getattr(pipe, "_all_hooks", None):
        pipe.enable_model_cpu_offload(device=device)
    else:
        pipe.enable_sequential_cpu_offload(device=device)


def parts_taken_by(pipeline_class: Any) -> set[str]:
    """The components and settings of its constructor."""
    return set().union(*pipeline_class._get_signature_keys(pipeline_class))


def missing_backends(transformers_class: Any) -> list[str]:
    """The packages for want of which transformers has put a dummy in place of a class, or of a processor's part."""
    classes = [transformers_class]
    if not getattr(transformers_class, "is_dummy", False) and hasattr(transformers_class, "get_attributes"):
        classes += [transformers.AutoVideoProcessor] * ("video_processor" in transformers_class.get_attributes())
    return [name for each in classes if getattr(each, "is_dummy", False) for name in each._backends]


def active_attention_backend() -> str:
    return _AttentionBackendRegistry.get_active_backend()[0].value


def backend_of(processor: object) -> str:
    """The attention backend that has been set on it. Empty if it uses the active one."""
    backend = getattr(processor, "_attention_backend", None) or ""
    return getattr(backend, "value", backend)


def set_backend(processor: Any, name: str) -> None:
    """A model's own method would also change the active backend, in some releases, and logs a warning."""
    processor._attention_backend = AttentionBackendName(name) if name else None


def is_attention_processor(value: object) -> bool:
    return hasattr(value, "_attention_backend")


def has_context_parallelism(processor: object) -> bool:
    """Whether diffusers' own `enable_parallelism` has been applied."""
    return getattr(processor, "_parallel_config", None) is not None


def release_xfusers_groups() -> None:
    """xfuser and yunchang keep these after they have been destroyed, and with them their sockets and threads."""
    from xfuser.core.distributed import parallel_state
    from yunchang.globals import PROCESS_GROUP

    parallel_state._DIT = PROCESS_GROUP.ULYSSES_PG = PROCESS_GROUP.RING_PG = None
