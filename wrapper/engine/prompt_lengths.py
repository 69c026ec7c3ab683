"""Refusing a prompt whose end no text encoder would read."""

import functools
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .calls import PipelineCall
from .pipeline_spec import PipelineSpec
from .request import Request, RequestError
from .text_probe import Reader, TextProbe

_FURTHER_TEXT = re.compile(r"(negative_)?(prompt_\d)")  # for one encoder of several
_AT_ONCE = 4096  # texts to a tokenizer


class PromptLengths:
    def __init__(self, spec: PipelineSpec) -> None:
        self._spec = spec
        self._readers: dict[tuple[Any, ...], list[Reader]] = {}
        self._lock = threading.Lock()  # A tokenizer keeps the settings of the call that it is in.

    def check(self, call: PipelineCall, requests: Sequence[Request]) -> None:
        """They have the same settings, from which `call` was made."""
        asked = requests[0].settings
        if (
            asked.truncate_prompts
            or asked.max_sequence_length
            or "max_sequence_length" in (asked.pipeline_arguments or ())
        ):
            return
        whole = call.whole()
        columns: dict[str, Sequence[str | None]] = {
            "prompt": [request.prompt for request in requests],
            "negative_prompt": [request.negative_prompt for request in requests],
            **{name: [text] for name, text in whole.items() if _FURTHER_TEXT.fullmatch(name) and isinstance(text, str)},
        }
        with self._lock:
            for name, texts in columns.items():
                if any(texts) and (found := _first_unread(texts, self._readers_of(name, whole))):
                    raise _refusal(name, requests[found[0]], *found[1:], whole)
            if asked.window_prompts and (
                found := _first_unread(asked.window_prompts, self._readers_of("prompt", whole))
            ):
                raise _refusal(f"prompt of window {found[0] + 2}", requests[0], *found[1:], whole, "window_prompts")

    @functools.cached_property
    def _probe(self) -> TextProbe:
        return TextProbe(self._spec)

    def _readers_of(self, name: str, whole: Mapping[str, Any]) -> list[Reader]:
        """A negative prompt is cut as a prompt is. With a `prompt_2`, the second encoder no longer reads the first."""
        start = "negative_" if name.startswith("negative_") else ""
        others = [found[2] for key in whole if (found := _FURTHER_TEXT.fullmatch(key)) and whole.get(start + found[2])]
        key = name.removeprefix(start), whole.get("max_sequence_length"), *sorted(set(others))
        if key not in self._readers:
            arguments = {**dict.fromkeys(("prompt", *others), "a"), "max_sequence_length": key[1]}
            self._readers[key] = self._probe.readers(name.removeprefix(start), arguments)
        return self._readers[key]


def _first_unread(texts: Sequence[str | None], readers: list[Reader]) -> tuple[int, int, int] | None:
    """Its place, with its tokens and the limit for the encoder that reads the most."""
    if not readers:
        return None
    readers = sorted(readers, key=lambda reader: reader.limit)
    most = readers[-1].limit
    # A token has at least one byte, so short texts need no tokenizer. One more may mark the start of the first word.
    long = list({text: None for text in texts if text and len(text.encode()) >= most})
    for start in range(0, len(long), _AT_ONCE):
        unread, counts = long[start : start + _AT_ONCE], {}
        for reader in readers:
            ids = reader.tokenizer(unread, add_special_tokens=False, verbose=False)["input_ids"] if unread else []
            counts = {text: len(own) for text, own in zip(unread, ids, strict=True) if len(own) > reader.limit}
            unread = list(counts)
        if unread:
            return texts.index(unread[0]), counts[unread[0]], int(most)
    return None


def _refusal(
    name: str, request: Request, tokens: int, limit: int, whole: Mapping[str, Any], setting: str = ""
) -> RequestError:
    longer = "give a larger --max_sequence_length if the model takes one, " if "max_sequence_length" in whole else ""
    error = RequestError(
        f"The {name.replace('_', ' ')} has {tokens:,} tokens, and the model reads only the first {limit:,}. "
        f"Shorten it, {longer}or give --truncate_prompts to have its end dropped.",
        setting=setting or name,
        mentions=["max_sequence_length", "truncate_prompts"],
    )
    error.request = request
    return error
