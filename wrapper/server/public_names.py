"""What clients are told in place of the server's paths: the last part of each."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..engine.config import EngineConfig
from ..hub import split_expert

_OPENAIS_MODELS = ("gpt-image", "chatgpt-image", "dall-e", "sora")
_ABSOLUTE_FOLDERS = re.compile(r"""(?<![^\s'"`(\[=,])(?:/[^\s/'"`]+)+/(?=[^\s/'"`])""")


def without_folders(text: str) -> str:
    return _ABSOLUTE_FOLDERS.sub("", text)


class PublicNames:
    def __init__(self, config: EngineConfig, loras: Sequence[str], inputs: Mapping[str, Sequence[str]]) -> None:
        sources = [config.source, config.single_file, config.plan, *config.replacements.values()]
        sources += [split_expert(lora)[1] for lora in loras] + [file for files in inputs.values() for file in files]
        paths = [source for source in sources if source and os.path.exists(source)]  # A hub id is public as it is.
        self._names = {path: os.path.basename(os.path.abspath(path)) for path in paths}
        model = config.single_file or config.source
        self.model = self._names.get(model, model)
        self._own = {name.lower() for name in (self.model, config.model, config.source, "dit-wrapper", "")}
        spelt = {spelling: name for path, name in self._names.items() for spelling in (path, os.path.abspath(path))}
        self._in_text = sorted(
            ((path, name) for path, name in spelt.items() if os.sep in path.strip("./")), reverse=True
        )

    def means_the_model(self, name: str) -> bool:
        """Many clients send only OpenAI's names."""
        return name.lower() in self._own or name.startswith(_OPENAIS_MODELS)

    def in_text(self, text: str) -> str:
        """For a message, which may also have paths that we were never given, such as a library's."""
        for path, name in self._in_text:
            text = text.replace(path, name)
        return without_folders(text)

    def in_record(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Its flags then make the result in a folder that has those files. The prompts are the client's own."""
        prompts = {name: text for name, text in record["flags"].items() if name.endswith(("prompt", "prompts"))}
        public = self._in_value(record)
        return public | {"flags": public["flags"] | prompts}

    def _in_value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._in_value(name): self._in_value(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._in_value(item) for item in value]
        return self._names.get(value) or self.in_text(value) if isinstance(value, str) else value
