"""`--from`: rows from the records of results.

A record may come from anywhere. So it gives only flags that decide a result, and none that runs code or downloads.
"""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..aliases import RECIPES
from ..degrees import Degrees, check_shares
from ..engine.config import EngineConfig
from ..engine.declarations import declarations_of
from ..engine.request import Settings
from ..errors import UsageError
from ..hub import split_expert
from ..inputs.files import CONTINUED
from ..loading.digests import is_all_here
from ..results.listing import Entry, read_entries
from ..results.records import NAMING_WEIGHTS, listed, words_for
from ..screen import say
from . import flags
from .rows import Row

_OF_THE_RUN = [name for name, declared in declarations_of(EngineConfig).items() if declared.is_decisive]
_OF_A_ROW = list(declarations_of(Settings))
_KNOWN = {*_OF_THE_RUN, *_OF_A_ROW, "prompt", "negative_prompt", "seed", "input"}
_MOST_RANKS = 4096
_PUBLISHED = {lora for _, flags in RECIPES.values() for lora in flags.get("lora", ())}  # A recipe brings these anyway.
_OF_ONE_STRETCH = {"image", "last_image", "video", "mask", CONTINUED, "strength", "windows", "window_prompts"}
_GOES_WITH = {
    "lora_scale": "lora",
    "cache_config": "cache_method",
    "model_config": "model",
    "exact_attention_steps": "attention_backend",
}


def rows_from_records(asked: Namespace) -> tuple[list[Row], tuple[Degrees, tuple[int, ...]] | None]:
    """With their layout and shares. It also gives `asked` the model's flags that the user has left to the records."""
    if asked.dataset_path or len(asked.prompt or ()) > 1 or len(asked.negative_prompt or ()) > 1:
        raise UsageError("With --from, give no sheet, and at most one --prompt and one --negative_prompt.")
    redraws = asked.input_images == [asked.records]
    asked.input_images = None if redraws else asked.input_images
    parser, rows, of_the_run = flags.build_parser(), [], None
    records = _records_in(Path(asked.records))
    for file, entry in records:
        try:
            own = _left_to_the_record(entry.flags, asked, parser)
            rows.append(_row(file, own, asked, redraws))
        except UsageError as error:
            raise UsageError(f"The record of {file}: {error}") from None
        values = {name: own.get(name) for name in _OF_THE_RUN if getattr(asked, name) is None}
        of_the_run = values if of_the_run is None else of_the_run
        for name in (name for name in values if values[name] != of_the_run[name]):
            raise UsageError(
                f"The record of {file} has another --{name} than the first. Give that flag, or split them."
            )
    vars(asked).update(of_the_run or {})
    layouts = {_layout_of(entry) for _, entry in records} - {None}
    if len(layouts) > 1:
        say("Note: The records have several layouts, so the results may differ from theirs by rounding.")
    return rows, layouts.pop() if len(layouts) == 1 else None


def _layout_of(entry: Entry) -> tuple[Degrees, tuple[int, ...]] | None:
    """Of one replica."""
    try:
        degrees = Degrees(**entry.division[0] | {"data_parallel_degree": 1})
        check_shares(entry.division[1], degrees)
    except (TypeError, UsageError):
        return None
    return degrees, tuple(entry.division[1] or [1] * min(degrees.ranks, _MOST_RANKS))


def _records_in(path: Path) -> list[tuple[Path, Entry]]:
    if not path.exists():
        raise UsageError(f"--from needs a result or a folder of them, and there is none at {str(path)!r}.")
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    names = [file.name for file in files if file.suffix.lower() in (".png", ".mp4") and not file.name.startswith(".")]
    folder = path if path.is_dir() else path.parent
    if not (entries := [entry for entry in read_entries(folder, names).entries if entry.flags]):
        raise UsageError(f"{path} has no PNG or MP4 with a record. An editor or a web site may have dropped it.")
    for entry in filter(lambda entry: entry.unrecorded, entries):
        say(f"Note: The record of {entry.name} lacks {entry.unrecorded!r:.200}, so its result will differ.")
    return [(folder / entry.name, entry) for entry in entries]


def _left_to_the_record(recorded: dict[str, Any], asked: Namespace, parser: ArgumentParser) -> dict[str, Any]:
    """Those of its flags that the user has not given, read and checked as flags are."""
    for name in recorded.keys() - _KNOWN:
        raise UsageError(f"It has `{name:.40}`, which does not belong in a record.")
    left = {
        name: value
        for name, value in recorded.items()
        if name == "input" or (getattr(asked, name) is None and getattr(asked, _GOES_WITH.get(name, name)) is None)
    }
    own = {name: value for name, value in vars(parser.parse_args(words_for(left))).items() if value is not None}
    for name, value in own.items():
        if not _is_harmless(name, value, own):
            raise UsageError(
                f"Its --{name} is {value!r:.200}. That is not on this machine, or could run code. "
                f"If you trust it, give --{name} yourself."
            )
    return own


def _is_harmless(name: str, value: Any, own: dict[str, Any]) -> bool:
    if name in ("plan", "revision"):  # Anyone can add a revision to a model on the hub.
        return False
    if name == "attention_backend":
        return "hub" not in value
    if name == "model" and Path(value).is_file() and "model_config" not in own:
        return False  # Its configuration would be downloaded.
    return name not in NAMING_WEIGHTS or all(
        item in _PUBLISHED or is_all_here(split_expert(item)[1]) for item in listed(value)
    )


def _row(file: Path, own: dict[str, Any], asked: Namespace, redraws: bool) -> Row:
    prompt = (asked.prompt or own.get("prompt") or [None])[0]
    if prompt is None:
        raise UsageError("It has no prompt. Give --prompt.")
    if asked.continue_video:  # The record's own start, end and length have had their turn.
        inputs = [pair for pair in own.get("input", ()) if pair.partition("=")[0] not in _OF_ONE_STRETCH]
        own = {name: value for name, value in own.items() if name not in _OF_ONE_STRETCH} | {"input": inputs}
    changes = (*_settings(own), *_inputs(file, own, asked, redraws))
    return prompt, own.get("negative_prompt", [None])[0], own.get("seed", [None])[0], changes, "", 0


def _settings(own: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name in filter(own.__contains__, _OF_A_ROW):
        value = own[name]
        if name == "pipeline_arguments":
            yield from ((f"arguments.{key}", json.dumps(item)) for key, item in value.items())
        elif name == "scheduler_config":
            yield from ((f"scheduler.{key}", json.dumps(item)) for key, item in value.items())
        elif name == "cache_config":
            yield from (
                (f"cache.{key}", item if isinstance(item, float | int | None) else str(item))
                for key, item in value.items()
            )
        else:
            yield name, value[0] if name in flags.SWEPT else tuple(value) if isinstance(value, list) else value


def _inputs(file: Path, own: dict[str, Any], asked: Namespace, redraws: bool) -> Iterator[tuple[str, tuple[str, ...]]]:
    """With --strength and nothing else to redraw, the result itself is redrawn."""
    given = {pair.partition("=")[0] for pair in asked.input or ()}
    given |= {name for name, value in (("image", asked.input_images), ("video", asked.input_video)) if value}
    inputs: dict[str, tuple[str, ...]] = {}
    for name, _, path in (pair.partition("=") for pair in own.get("input", ())):
        inputs[name] = (*inputs.get(name, ()), path)
    kind = "video" if file.suffix.lower() == ".mp4" else "image"
    if redraws or (asked.strength and kind not in inputs):
        inputs[kind] = (str(file),)
    for name in sorted(inputs.keys() - given):
        if missing := [path for path in inputs[name] if not Path(path).is_file()]:
            raise UsageError(f"Its input `{name}` is not at {missing[0]!r:.200}. Give --input {name}=FILE.")
        yield f"inputs.{name}", inputs[name]
