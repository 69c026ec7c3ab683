"""From the command's words to the objects that carry its work. Nothing here needs torch."""

import difflib
import itertools
import math
import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..cache.settings import CACHES
from ..engine.config import EngineConfig
from ..engine.declarations import declarations_of
from ..engine.request import Settings
from ..errors import UsageError
from ..hub import commit_of, split_expert
from ..inputs.files import CONTINUED, files_in
from ..results.folder import RESULT
from ..server.config import ServerConfig
from . import flags, xdit
from .batch import Batch
from .rows import MOST_REQUESTS, Changes, Row, too_many_results

_FOR_BATCHES = ("batch_size", "num_iterations")
_CLOSE_ENOUGH = 0.8  # to suggest a flag


class EachInput(NamedTuple):
    """An input that is a folder or a glob, and gives a result for each file."""

    argument: str
    pattern: str
    files: list[str]


@dataclass(frozen=True)
class Options:
    command: str
    config: EngineConfig
    settings: Settings  # of every request, unless its row or its body says otherwise
    batch: Batch
    server: ServerConfig
    each_input: EachInput | None
    notices: tuple[str, ...]
    seeds: tuple[int, ...]  # each of which every prompt gets
    sweep: tuple[Changes, ...]  # likewise
    recorded: tuple[Row, ...]  # what --from has found


def parse(words: Sequence[str]) -> Options:
    command, words = (words[0], words[1:]) if words and words[0] in flags.COMMANDS else ("generate", words)
    parsed, recorded, layout = _parsed(words), list[Row](), None
    if parsed.records is not None:
        from .from_records import rows_from_records  # It imports numpy.

        recorded, layout = rows_from_records(parsed)
    if parsed.model is None:
        raise UsageError("Give --model, or --from with a result. See dit-wrapper --help.")
    seeds, sweep = tuple(parsed.seed or ()), _sweep(parsed, command)
    config = EngineConfig(**_with_our_backend(flags.given_for(EngineConfig, parsed)), recorded_layout=layout)
    batch, server = Batch(**flags.given_for(Batch, parsed)), ServerConfig(**flags.given_for(ServerConfig, parsed))
    inputs, each_input = _inputs(batch)
    settings = Settings(**_with_our_cache(flags.given_for(Settings, parsed)), inputs=inputs)
    for lora in (*settings.lora, *server.all_loras):
        check_weights_exist("The LoRA", split_expert(lora)[1])
    for name, source in config.replacements.items():
        check_weights_exist(f"--{name}", source)

    idle = dict(_idle_flags(command, config, settings, batch))
    notices = [f"--{name} has no effect {when}." for name, when in idle.items() if getattr(parsed, name) is not None]
    if len(batch.input_images) > 2 and not each_input:
        notices.append(
            f"All {len(batch.input_images)} pictures go into each call. For a result from each, give their folder, "
            "or put the glob in quotes."
        )
    batch = replace(batch, batch_size=1) if "batch_size" in idle else batch
    return Options(command, config, settings, batch, server, each_input, tuple(notices), seeds, sweep, tuple(recorded))


def ranks_for_doctor(words: Sequence[str]) -> int | None:
    parsed = _parsed(words)
    for name, value in vars(parsed).items():
        if value is not None and name not in ("nproc_per_node", "verbose"):
            raise UsageError(f"doctor has a model of its own, and takes no --{name}. For yours, use `verify`.")
    return parsed.nproc_per_node


def check_weights_exist(what: str, source: str) -> None:
    """Loading would find out only after the model has loaded."""
    try:
        commit_of(source)
    except UsageError as error:
        raise UsageError(f"{what} {error}") from None


def _parsed(words: Sequence[str]) -> Namespace:
    parser = flags.build_parser()
    words = [re.sub(r"(?<=^--)[\w-]+(?==|\Z)", lambda name: name[0].replace("-", "_"), word) for word in words]
    parsed, unknown = parser.parse_known_args(words)
    if unknown:
        close = difflib.get_close_matches(unknown[0].partition("=")[0], parser._option_string_actions, 1, _CLOSE_ENOUGH)
        advice = f"Did you mean {close[0]}?" if close else "See dit-wrapper --help."
        raise _unsupported(unknown[0].partition("=")[0], advice)
    for name, harmless in xdit.HARMLESS_VALUES.items():
        if getattr(parsed, name) not in (None, harmless):
            raise _unsupported(f"--{name} {getattr(parsed, name)}")
    return parsed


def _unsupported(flag: str, otherwise: str = "") -> UsageError:
    matches = (text for pattern, text in xdit.ALTERNATIVES.items() if flag[:2] == "--" and re.search(pattern, flag))
    return UsageError(f"{flag} is not supported. {next(matches, otherwise)}")


def _sweep(parsed: Namespace, command: str) -> tuple[Changes, ...]:
    """Every combination of the settings that have several values. It leaves each flag its first."""
    values = {name: dict.fromkeys(given) for name in flags.SWEPT if (given := getattr(parsed, name))}
    for name, given in values.items():
        setattr(parsed, name, next(iter(given)))
        if len(given) > 1 and command == "serve":
            raise UsageError(f"A server's --{name} is a default, so give only one.")
    each = [[(name, value) for value in given] for name, given in values.items() if len(given) > 1 and name != "seed"]
    if math.prod(map(len, each)) > MOST_REQUESTS:
        raise too_many_results()
    return tuple(itertools.product(*each)) if each else ()


def _with_our_backend(given: dict[str, Any]) -> dict[str, Any]:
    """From xDiT's name for it."""
    backend = given.get("attention_backend", "")
    return given | {"attention_backend": xdit.ATTENTION_BACKENDS.get(backend, backend) or None}


def _with_our_cache(given: dict[str, Any]) -> dict[str, Any]:
    """From cache-dit's names for its settings."""
    method = given.get("cache_method")
    if method == "none" or (method is None and not given.get("cache_config")):
        return given
    if method not in CACHES:
        raise _unsupported(f"--cache_method {method or 'left out'}", f"Use one of {', '.join(CACHES)}.")
    known, settings = [field.name for field in fields(CACHES[method])], {}
    for key, value in given.get("cache_config", {}).items():
        name = xdit.CACHE_KEYS.get(key, key)
        name = "order" if name == "taylor_order" and "order" in known else name
        settings[name if name in known else key] = None if name.startswith("max_") and value == -1 else value
    return given | {"cache_config": settings}


def _inputs(batch: Batch) -> tuple[dict[str, tuple[str, ...]], EachInput | None]:
    """The files for each of the pipeline's arguments."""
    pairs = [("image", file) for file in batch.input_images]
    pairs += [(name, file) for name, file in (("video", batch.input_video), (CONTINUED, batch.continue_video)) if file]
    inputs: dict[str, tuple[str, ...]] = {}
    each_input = None
    for name, file in pairs + [pair.partition("=")[::2] for pair in batch.input]:
        inputs[name] = (*inputs.get(name, ()), file)
        if Path(file).is_file():
            continue
        files = [item for item in files_in(name, file) if not _is_own_result(item, batch)]
        if each_input or not files:
            raise UsageError(
                f"Only one input can be a folder or a glob, and it must have more than this run's own results. "
                f"To pair {file} with another, list both in a sheet, and give --dataset_columns all."
            )
        each_input = EachInput(name, file, files)
    return inputs, each_input


def _is_own_result(file: str, batch: Batch) -> bool:
    path = Path(file)
    return bool(RESULT.fullmatch(path.name)) and path.parent.resolve() == Path(batch.output_directory).resolve()


def _idle_flags(command: str, config: EngineConfig, settings: Settings, batch: Batch) -> Iterator[tuple[str, str]]:
    """Each that would have no effect, and when that is so."""
    yield from dict.fromkeys(("warmup_steps", "no_use_resolution_binning"), "here").items()
    if not batch.dataset_path:
        yield from dict.fromkeys(("dataset_columns", "dataset_encoding"), "without --dataset_path").items()
    if config.nnodes == 1:
        yield from dict.fromkeys(("master_addr", "master_port"), "on one machine").items()
    if command != "plan":
        yield "card", "without `plan`"
    if command != "serve":
        yield from dict.fromkeys(declarations_of(ServerConfig), "without `serve`").items()
    if command in ("serve", "verify"):
        yield from dict.fromkeys(_FOR_BATCHES, f"in `{command}`").items()
        if command == "verify":
            yield "warmup_calls", "in `verify`"
    elif settings.cache or any(name.endswith("_per_prompt") for name in settings.pipeline_arguments or ()):
        yield "batch_size", "with a cache, or with several results from one call, which a batch would change"
    elif not settings.may_share_a_call:
        yield "batch_size", "with inputs or windows"
