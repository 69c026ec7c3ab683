"""A row: one prompt, with whatever it has in place of the flags' values. Sheets, sweeps and records all give rows."""

import json
from dataclasses import replace
from typing import Any

from ..engine.request import Settings
from ..errors import UsageError

MOST_REQUESTS = 1_000_000

# Each names a setting, an input as "inputs.image", a cache's setting as "cache.threshold", another argument as
# "arguments.eta", or a scheduler's setting as "scheduler.shift". The values of the last two are JSON.
Changes = tuple[tuple[str, Any], ...]
Row = tuple[str, str | None, int | None, Changes, str, int]  # as a Request, but its seed may still be open


def too_many_results() -> UsageError:
    return UsageError(f"This is over the limit of {MOST_REQUESTS:,} results in one run. Split the work.")


class ChangedSettings(dict[Changes, Settings]):
    """The flags' settings with each set of changes, made once, so that rows which are alike share the object."""

    def __init__(self, unchanged: Settings) -> None:
        super().__init__({(): unchanged})

    def __missing__(self, changes: Changes) -> Settings:
        unchanged, own, cache = self[()], dict[str, Any](), dict[str, Any]()
        for key, value in changes:
            group, _, name = key.rpartition(".")
            if group == "inputs":
                own["inputs"] = {**own.get("inputs", unchanged.inputs), name: value}
            elif group == "cache":
                cache[name] = value
            elif holder := {"arguments": "pipeline_arguments", "scheduler": "scheduler_config"}.get(group):
                own[holder] = {**(own.get(holder, getattr(unchanged, holder)) or {}), name: json.loads(value)}
            else:
                own[name] = value
        if "lora" in own:  # The flag's scales were for other LoRAs.
            own.setdefault("lora_scale", ())
        if cache or "cache_method" in own:  # Likewise, the flag's settings may be another cache's.
            is_same = own.get("cache_method", unchanged.cache_method) == unchanged.cache_method
            own["cache_config"] = {**((unchanged.cache_config or {}) if is_same else {}), **cache}
        return self.setdefault(changes, replace(unchanged, **own))
