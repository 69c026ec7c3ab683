"""Where the server listens, whom it answers, and how much it takes on. Nothing here needs its extra."""

from dataclasses import dataclass
from functools import cached_property

from ..engine.declarations import COUNT, NATURAL, PORT, SECONDS, declaring
from ..errors import UsageError

API_KEY_VARIABLE = "DIT_WRAPPER_API_KEY"

_serve = declaring("serve")


@dataclass(frozen=True)
class ServerConfig:
    host: str = _serve("127.0.0.1", "any but this machine's own needs a key")
    port: int = _serve(8000, "to listen at", limit=PORT)
    api_key: str | None = _serve(None, f"or set {API_KEY_VARIABLE}, which other users cannot read", metavar="KEY")
    no_api_key: bool = _serve(False, "let anyone who can reach --host use the server")
    lora_modules: tuple[str, ...] = _serve(
        (), "those among which a request may choose. A name may have one for each expert", metavar="NAME=LORA"
    )
    max_queue: int = _serve(16, "requests that may wait", limit=NATURAL)
    max_pixels: int = _serve(2048**2, "of a picture or a frame", limit=COUNT)
    max_frames: int = _serve(257, "of a video, made or uploaded", limit=COUNT)
    max_steps: int = _serve(200, "of denoising", limit=COUNT)
    keep_videos: float = _serve(86400, "after which a finished video is removed", limit=SECONDS, metavar="SECONDS")

    def __post_init__(self) -> None:
        if not all(name and all(loras) for name, loras in self.named_loras.items()):
            raise UsageError("Give each of --lora_modules as NAME=LORA.")

    @cached_property
    def named_loras(self) -> dict[str, tuple[str, ...]]:
        pairs = [pair.partition("=")[::2] for pair in self.lora_modules]
        return {name: tuple(lora for other, lora in pairs if other == name) for name, _ in pairs}

    @property
    def all_loras(self) -> list[str]:
        return [lora for loras in self.named_loras.values() for lora in loras]
