"""Which of a run's requests a folder has already."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..engine.request import Request, Settings
from ..results.folder import Folder, key
from ..results.records import Recipe, fingerprint

if TYPE_CHECKING:
    from ..engine.engine import Engine


class Ledger:
    def __init__(self, engine: "Engine", folder: Folder) -> None:
        self._engine, self._folder = engine, folder
        self._recipes: dict[Settings, Recipe] = {}
        self._by_source: dict[Settings, tuple[list[str], str | None]] = {}

    def fingerprint(self, request: Request) -> str:
        prompt, negative_prompt, seed, settings, _, _ = request
        if (recipe := self._recipes.get(settings)) is None:
            recipe = self._recipes[settings] = self._engine.recipe(settings)
        return recipe.fingerprint(prompt, negative_prompt, seed)

    def unfinished(self, requests: Sequence[Request]) -> list[int]:
        """Their places in `requests`. Of several that are the same, only the first."""
        finished, seen, places = self._folder.finished(), set(), []
        for place, request in enumerate(requests):
            own = key(request.name, self.fingerprint(request))
            if own not in seen and not (finished and (own in finished or self._has_by_source(request, finished))):
                places.append(place)
            seen.add(own)
        return places

    def _has_by_source(self, request: Request, finished: set[str]) -> bool:
        """Whether it is there under a fingerprint that knew the weights only by name."""
        recipe = self._recipes[request.settings]
        if request.settings not in self._by_source:
            self._by_source[request.settings] = self._engine.recorder.named_by_source(request.settings, recipe)
        texts, usual_negative = self._by_source[request.settings]
        negative = usual_negative if request.negative_prompt is None else request.negative_prompt
        keys = (key(request.name, fingerprint(text, request.prompt, negative, request.seed)) for text in texts)
        return not finished.isdisjoint(keys) and self._folder.adopts(recipe.contents)
