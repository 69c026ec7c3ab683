"""Knowing, on a rank, which bytes the loaded weights came from."""

import os
from collections.abc import Collection

from torch import nn

from ..distributed.mesh import current_mesh
from ..errors import FileChangedError, UsageError
from ..hub import is_file, split_expert
from ..loading.checkpoint import Checkpoint
from ..loading.loras import Commits, Loras
from ..memory.mapped_files import check_files_are_unchanged, stamp_of, vouch_for, written_files
from .recording import content_now


class LoadedContents:
    """Make it before the model is loaded. Only a replica's first rank, which writes the records, hashes the model."""

    def __init__(self, checkpoint: Checkpoint | None, plan: str | None, commits: Commits, is_first: bool) -> None:
        """There is no checkpoint if a pool's function loads the model."""
        self._commits = commits
        self._of_the_model = checkpoint.digests() if checkpoint and is_first else {}
        if plan and is_first:
            self._of_the_model[plan] = self._now(plan)
        self._of_loras: dict[str, str] = {}

    def __getitem__(self, source: str) -> str:
        return self._of_loras.get(source) or self._of_the_model.get(source, "")

    def check_model(self, models: Collection[nn.Module], may_reload: bool) -> None:
        """Before a call, on all ranks. Unchanged bytes change nothing, whatever the times of their files."""
        mesh, written = current_mesh(), {file: stamp_of(file) for file in written_files(models)}
        if not (may_reload or any(mesh.all_gather_number(bool(written)))):
            return  # A file that another has replaced stays mapped as it was.
        changed = [source for source, content in self._of_the_model.items() if self._has_changed(source, content)]
        if not any(mesh.all_gather_number(bool(changed))):
            for file, stamp in written.items():
                vouch_for(file, stamp, models)
        elif may_reload:
            error = FileChangedError(f"{next(iter(changed), 'The model')} has changed since it was loaded.")
            error.is_before_the_call = True
            raise error
        check_files_are_unchanged(models)

    def use_loras(self, loras: Loras, names: Collection[str], scales: tuple[float, ...], commits: Commits) -> None:
        """One whose file has changed is read again. One whose file has gone stays as long as it is loaded."""
        for name in names:
            source = split_expert(name)[1]
            if loras.digest_of(name) is None or os.path.exists(source):
                if (content := content_now(name, commits.get(source))) != self._of_loras.get(name):
                    loras.unload([name])
                self._of_loras[name] = content
        loras.use(list(names), scales, commits)
        for name in names:  # It may have changed again since it was hashed.
            if is_file(source := split_expert(name)[1]) and source not in commits:
                self._of_loras[name] = name.removesuffix(source) + str(loras.digest_of(name))
        self._of_loras = {name: item for name, item in self._of_loras.items() if loras.digest_of(name)}

    def _now(self, source: str) -> str:
        return content_now(source, self._commits.get(source))

    def _has_changed(self, source: str, content: str) -> bool:
        try:
            return os.path.exists(source) and self._now(source) != content
        except (OSError, ValueError, UsageError):  # It is being written.
            return True
