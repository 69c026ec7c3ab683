"""Which of a run's requests a folder has already."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from PIL import Image

from ..engine.recording import named_by_source
from ..engine.request import Request, Settings
from ..errors import UsageError, WrapperError
from ..hub import commit_of, is_file, local_file, split_expert
from ..inputs.files import is_video
from ..inputs.media import read_inputs
from ..loading.files import read_files
from ..loading.lora_files import lora_file
from ..results.folder import Folder, key
from ..results.records import Recipe, fingerprint

if TYPE_CHECKING:
    from ..engine.engine import Engine


_WERE_DROPPED = re.compile(r"\.(scale_weight|weight_scale|dora_scale|diff(_[bm])?)$|^text_encoders\.")


class Ledger:
    def __init__(self, engine: "Engine", folder: Folder) -> None:
        self._engine, self._folder = engine, folder
        self._recipes: dict[Settings, Recipe] = {}
        self._had_dropped_tensors = functools.cache(_had_dropped_tensors)
        self._by_source: dict[Settings, tuple[list[str], str | None]] = {}

    def fingerprint(self, request: Request) -> str:
        prompt, negative_prompt, seed, settings, _, _ = request
        if (recipe := self._recipes.get(settings)) is None:
            recipe = self._recipes[settings] = self._corrected(self._engine.planned_recipe(settings))
        return recipe.fingerprint(prompt, negative_prompt, seed)

    def fingerprint_as_made(self, request: Request, recipe: Recipe) -> str:
        """A file may have changed since the run was planned."""
        corrected = replace(recipe, corrections=self._recipes[request.settings].corrections)
        return corrected.fingerprint(request.prompt, request.negative_prompt, request.seed)

    def unfinished(self, requests: Sequence[Request]) -> list[int]:
        """Their places in `requests`. Of several that are the same, only the first."""
        finished, seen, places = self._folder.finished(), set(), []
        for place, request in enumerate(requests):
            own = key(request.name, self.fingerprint(request))
            if own not in seen and not (finished and (own in finished or self._has_by_source(request, finished))):
                places.append(place)
            seen.add(own)
        return places

    def _corrected(self, recipe: Recipe) -> Recipe:
        """A result for which tensors of these files were dropped has another fingerprint, and is made again."""
        loras = {split_expert(lora)[1] for lora in recipe.flags.get("lora", ())}
        sources = (split_expert(source)[1] for source in recipe.contents if source != recipe.flags.get("plan"))
        is_corrected = any(self._had_dropped_tensors(source, source in loras) for source in sources)
        return replace(recipe, corrections=("every tensor",)) if is_corrected else recipe

    def _has_by_source(self, request: Request, finished: set[str]) -> bool:
        """Whether it is there under a fingerprint that knew the weights only by name."""
        recipe = self._recipes[request.settings]
        if request.settings not in self._by_source:
            was_right = not (recipe.corrections or self._engine.spec.makes_video or _were_misread(request.settings))
            found = named_by_source(self._engine.spec, request.settings, recipe) if was_right else ([], None)
            self._by_source[request.settings] = found
        texts, usual_negative = self._by_source[request.settings]
        negative = usual_negative if request.negative_prompt is None else request.negative_prompt
        keys = (key(request.name, fingerprint(text, request.prompt, negative, request.seed)) for text in texts)
        return not finished.isdisjoint(keys) and self._folder.adopts(recipe.contents)


def _had_dropped_tensors(source: str, is_lora: bool) -> bool:
    if not (is_lora or is_file(source)):
        return False
    try:
        file = lora_file(source, commit_of(source)) if is_lora else local_file(source)
        return any(map(_WERE_DROPPED.search, read_files([file]).tensors))
    except WrapperError:  # The engine's checks name the row.
        return False


def _were_misread(settings: Settings) -> bool:
    """Before records had `contents`, a picture was not read as a viewer shows it."""
    for name, files in settings.inputs.items():
        for file in files:
            with suppress(OSError, UsageError):
                shown = read_inputs({name: [file]}, None, None, with_alpha=False)[name]
                if is_video(name, file) or shown.tobytes() != Image.open(file).convert("RGB").tobytes():
                    return True
    return False
