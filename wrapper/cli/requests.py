"""The requests of a run: from its flags, a prompt file, and a folder of inputs."""

import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..engine.request import NOT_TEXT, SEED, Request, RequestError, UnknownArgumentError
from ..errors import UsageError
from .batch import Batch
from .options import EachInput, Options
from .rows import MOST_REQUESTS, ChangedSettings, Changes, Row, too_many_results
from .sheet import Sheet, near_miss, safe_name

_USUAL_SEED = 42
_SEEDS, _ALL_SEEDS = 2**63, int(SEED.most) + 1


def read_requests(options: Options) -> tuple[list[Request], list[str]]:
    """With the notices of the flags and of the sheet."""
    batch, settings = options.batch, ChangedSettings(options.settings)
    prompts = batch.prompt or [""] * (options.command == "plan" and not batch.dataset_path)
    if not options.recorded and bool(prompts) == bool(batch.dataset_path):
        raise UsageError("Give either --prompt or --dataset_path.")
    for text in (*prompts, *batch.negative_prompt, *(text or "" for row in options.recorded for text in row[:2])):
        if NOT_TEXT.search(text):
            raise UsageError(f"The prompt {text!r:.60} is not UTF-8. Set the terminal to that, or use a prompt file.")
    sheet = Sheet(batch, settings)
    rows: Iterable[Row] = options.recorded or [(text, None, None, (), "", 0) for text in prompts] or sheet.rows()
    was_collecting = gc.isenabled()
    gc.disable()  # It would go through a million rows again and again, to find nothing.
    try:
        if options.sweep or options.each_input or len(options.seeds) > 1 or batch.num_images_per_prompt > 1:
            _check_count(rows := list(rows), options)
        return _expand(rows, options, settings), [*options.notices, *sheet.notices]
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def naming_the_row(options: Options) -> Iterator[None]:
    """Around the engine's checks, which know a request but not where it came from."""
    try:
        yield
    except RequestError as error:
        if (request := error.request) is None or (len(options.batch.prompt) == 1 and not options.each_input):
            raise
        place = place_of(request, options.batch)
        columns = (request.settings.pipeline_arguments or {}).keys() - (
            options.settings.pipeline_arguments or {}
        ).keys()
        hint = ""
        if error.setting in columns and isinstance(error, UnknownArgumentError):
            meant = near_miss(error.setting or "")
            hint = f" Did you mean `{meant}`?" if meant else " It is a column: list the others in --dataset_columns."
        raise UsageError(f"{place}: {error}{hint}") from None


def place_of(request: Request, batch: Batch) -> str:
    return f"{batch.dataset_path}, line {request.line}" if request.line else f"{request.prompt!r:.40}"


def _check_count(rows: Iterable[Row], options: Options) -> None:
    """Before anything is built for them."""
    each, swept, count = options.each_input, defaultdict(set), 0
    for name, value in itertools.chain.from_iterable(options.sweep):
        swept[name].add(value)
    for _, _, seed, changes, _, _ in rows:
        own = dict(changes)
        files = len(each.files) if each and f"inputs.{each.argument}" not in own else 1
        points = math.prod(len(values) for name, values in swept.items() if name not in own)
        count += files * points * (len(options.seeds) or 1 if seed is None else 1) * options.batch.num_images_per_prompt
        if count > MOST_REQUESTS:
            raise too_many_results()


def _expand(rows: Iterable[Row], options: Options, settings: ChangedSettings) -> list[Request]:
    """Each row, for each file of a folder, each point of a sweep, each seed, and each of --num_images_per_prompt."""
    batch, each_input = options.batch, options.each_input
    negatives, copies = batch.negative_prompt or [None], batch.num_images_per_prompt
    usual_seeds, sweep = options.seeds or (_USUAL_SEED,), options.sweep
    requests: list[Request] = []
    repeats: dict[object, int] = {}
    count = 0
    for count, (text, negative, own_seed, own_changes, own_name, line) in enumerate(rows, 1):
        if negative is None:
            negative = negatives[(count - 1) % len(negatives)]
        variants: Iterable[tuple[Changes, str]] = (
            _for_each_file(each_input, options, own_changes, own_name) if each_input else ((own_changes, own_name),)
        )
        if sweep:  # A row's own cell wins.
            variants = {(tuple(dict((*swept, *own)).items()), name): None for own, name in variants for swept in sweep}
        for changes, name in variants:
            # Not by position: adding a line or a file then changes no other result.
            key = (text, changes) if changes else text
            earlier = repeats.get(key, 0)
            repeats[key] = earlier + copies
            for start in usual_seeds if own_seed is None else (own_seed,):
                first, modulus = (start + earlier, _SEEDS) if own_seed is None else (start, _ALL_SEEDS)
                for seed in range(first, first + copies):
                    request = text, negative, seed % modulus, settings[changes], name, line
                    requests.append(tuple.__new__(Request, request))
        if len(requests) > MOST_REQUESTS:
            raise too_many_results()
    if not count:
        raise UsageError(f"{batch.dataset_path} has no prompts.")
    if len(negatives) not in (1, count):
        raise UsageError(f"Give one --negative_prompt, or one for each of the {count} prompts.")
    return requests


def _for_each_file(each: EachInput, options: Options, changes: Changes, name: str) -> Iterator[tuple[Changes, str]]:
    if f"inputs.{each.argument}" in dict(changes):  # The row has its own.
        yield changes, name
        return
    for file in each.files:
        own = tuple(file if item == each.pattern else item for item in options.settings.inputs[each.argument])
        yield (*changes, (f"inputs.{each.argument}", own)), safe_name(f"{Path(file).stem}-{name}")
