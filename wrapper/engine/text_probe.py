"""Finding how many tokens of a prompt a pipeline reads, from the pipeline's own code and with no weights.

Each cuts in its own way: in the tokenizer or after the encoder, and within a template or without one. So its text is
run with the real tokenizers, on a very long prompt, and with encoders that only hand back the ids that they are given.
"""

import inspect
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from ..compat import on_the_cpu, tree_leaves
from ..runtime.adapter import is_text_encoder
from .pipeline_spec import PipelineSpec
from .variants import defaults_of

_FILLER = " ".join("z" * 8192)  # A limit beyond this counts as none.
_OFFSET = 0.5  # added to each id, so that the padding of embeddings is none
_WIDTH, _DEPTH = 4, 80  # of a stand-in's states
_NO_SAFETY_CHECKER = {"safety_checker": nn.Module(), "feature_extractor": nn.Module(), "enable_safety_checker": False}


class Reader(NamedTuple):
    """A text encoder."""

    tokenizer: Any
    limit: float  # in a prompt's own tokens, without the template's and the special ones


class TextProbe:
    def __init__(self, spec: PipelineSpec) -> None:
        self._spec = spec
        self._parts = dict(self._text_parts())
        self._encoders = [
            part for name, part in self._parts.items() if isinstance(part, _Echo) and is_text_encoder(name)
        ]
        parts = [getattr(part, "tokenizer", part) for part in self._parts.values() if not isinstance(part, nn.Module)]
        self._tokenizers = [part for part in parts if isinstance(part, transformers.PreTrainedTokenizerBase)]

    def readers(self, name: str, arguments: Mapping[str, Any]) -> list[Reader]:
        """Those of the text argument `name`, in a call with these other `arguments`. With none, nothing is known."""
        for encoder in self._encoders:
            encoder.seen.clear()
        try:
            with torch.no_grad():
                outputs = self._encode({**arguments, name: _FILLER})
        except Exception:  # Its code needs more than stand-ins.
            outputs = None
            if not all(encoder.seen for encoder in self._encoders):  # Then the stated limit will have to do.
                limit = arguments.get("max_sequence_length")
                return [Reader(tokenizer, limit) for tokenizer in self._tokenizers if limit]
        seen = [ids for encoder in self._encoders for ids in encoder.seen]
        states = [leaf for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor) and leaf.ndim > 1 and leaf.numel()]
        kept = [each[..., 0].float() - _OFFSET for each in states]
        readers = []
        for tokenizer in self._tokenizers:
            ids = tokenizer(_FILLER, add_special_tokens=False, verbose=False)["input_ids"]
            # A pooled encoder keeps no single token, and has read all that it was given.
            counts = [count for tensors in (seen, kept) if (count := _longest_run(tensors, set(ids))) > 1]
            if counts:
                readers.append(Reader(tokenizer, min(counts) if min(counts) < len(ids) else float("inf")))
        return readers

    def _encode(self, arguments: Mapping[str, Any]) -> Any:
        shell, stock = self._spec.shell, type(self._spec.shell)
        parts = {**vars(shell), **self._parts}
        if self._spec.is_modular:
            pipe = shell.blocks.sub_blocks["text_encoder"].init_pipeline()
            pipe.__class__ = on_the_cpu(type(pipe))
            vars(pipe).update({name: parts[name] for name in pipe.component_names if parts.get(name) is not None})
            return pipe(**{name: arguments[name] for name in arguments.keys() & pipe.default_call_parameters}).values
        given = {name: parts.get(name, shell.config.get(name)) for name in defaults_of(stock.__init__)}
        # Given none, some constructors would download a safety checker.
        given |= {name: stand_in for name, stand_in in _NO_SAFETY_CHECKER.items() if name in given}
        pipe = on_the_cpu(stock)(**given)
        known = {
            **arguments,
            "device": torch.device("cpu"),
            "dtype": torch.float32,
            "do_classifier_free_guidance": False,
        }
        known |= {"num_images_per_prompt": 1, "num_videos_per_prompt": 1, "clean_caption": False}
        parameters = inspect.signature(pipe.encode_prompt).parameters
        needed = [
            name for name, item in parameters.items() if known.get(name) is not None or item.default is item.empty
        ]
        return pipe.encode_prompt(**{name: known.get(name) for name in needed})

    def _text_parts(self) -> Iterable[tuple[str, Any]]:
        """The real tokenizers and processors, and a stand-in for each of transformers' models."""
        for name, component in self._spec.checkpoint.components.items():
            kind: Any = component.kind or object
            if issubclass(kind, transformers.PreTrainedModel):
                config = kind.config_class.from_pretrained(component.folder.repository, **component.folder.place)
                yield name, _Echo(config, kind.__name__.endswith("WithProjection"))
            elif issubclass(kind, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin):
                yield name, kind.from_pretrained(component.folder.repository, **component.folder.place)


class _Echo(nn.Module):
    """In place of a text encoder. All of a token's states are its id."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, config: object, pools_first: bool) -> None:
        """`pools_first` is for a class whose first output is the pooled one."""
        super().__init__()
        self.config, self._pools_first, self.weight = config, pools_first, nn.Parameter(torch.zeros(()))
        self.seen: list[Tensor] = []

    @property
    def model(self) -> "_Echo":
        """Some pipelines pass by the head of a language model."""
        return self

    language_model = model

    def forward(self, input_ids: Tensor, *_: object, **__: object) -> "_States":
        self.seen.append(input_ids)
        return _States((input_ids + _OFFSET)[..., None].repeat(1, 1, _WIDTH), self._pools_first)


class _States:
    """Answers as any of transformers' outputs."""

    def __init__(self, states: Tensor, pools_first: bool) -> None:
        self.last_hidden_state, self.hidden_states = states, (states,) * _DEPTH
        self.pooler_output = self.text_embeds = torch.zeros(len(states), _WIDTH)
        self._first = self.pooler_output if pools_first else states

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, key) if isinstance(key, str) else self._first


def _longest_run(tensors: Iterable[Tensor], ids: set[int]) -> int:
    runs = (itertools.groupby(tensor.flatten().tolist(), ids.__contains__) for tensor in tensors)
    return max((len(list(run)) for each in runs for is_filler, run in each if is_filler), default=0)
