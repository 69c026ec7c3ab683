"""The flags that say which results a run makes, and where they go."""

from dataclasses import dataclass

import webencodings

from ..costs import CARDS
from ..engine.declarations import COUNT, NATURAL, Range, declaring
from ..engine.request import WHAT_TO_MAKE
from ..errors import UsageError

_work, _speed = declaring(WHAT_TO_MAKE), declaring("speed")


def _encoding(word: str) -> str:
    if webencodings.lookup(word) is None:
        raise UsageError(f"{word} is unknown. Try utf-8 or windows-1252")
    return word


@dataclass(frozen=True)
class Batch:
    prompt: tuple[str, ...] = _work((), "one or more", metavar="TEXT")
    negative_prompt: tuple[str, ...] = _work((), "one for all prompts, or one for each", metavar="TEXT")
    dataset_path: str | None = _work(
        None, "prompts, as .txt, .csv, .tsv, .md or .jsonl", metavar="FILE", also=("prompt_file",)
    )
    dataset_encoding: str = _work("utf-8", "if it has no byte-order mark", read=_encoding, metavar="NAME")
    dataset_columns: tuple[str, ...] = _work((), "`all`, or the columns that set a row's arguments", metavar="NAME")
    seed: int | None = _work(None, "for each prompt, plus 1 each time that it is repeated (42)", limit=NATURAL)
    num_images_per_prompt: int = _work(
        1, "each with the next seed", limit=Range(int, 1, 10**6), also=("num_videos_per_prompt",)
    )
    input_images: tuple[str, ...] = _work(
        (), "a folder or a quoted glob gives a result each", metavar="FILE", also=("img_file_path",)
    )
    input_video: str | None = _work(None, "the same", metavar="FILE")
    continue_video: str | None = _work(None, "a clip that the result begins with, and goes on from", metavar="FILE")
    input: tuple[str, ...] = _work((), "any other picture or video, as in mask_image=mask.png", metavar="NAME=FILE")
    records: str | None = _work(
        None, "a result, or a folder of them, whose records give all that no flag does", metavar="PATH", flag="from"
    )
    task: str | None = _work(None, "checked against the inputs, which decide", choices=("t2i", "t2v", "i2i", "i2v"))
    output_directory: str = _work(".", "for the results", metavar="FOLDER")

    batch_size: int | None = _speed(
        None,
        "results in one call, each with its own noise (1, or more where blocks are streamed)",
        limit=Range(int, 1, 1024),
    )
    card: str | None = _speed(
        None, "for `plan`, in place of the cards that are here", choices=tuple(CARDS), read=str.lower
    )
    num_iterations: int = _speed(1, "how often to make and time each result", limit=COUNT)
    warmup_calls: int | None = _speed(
        None, "untimed calls before the first (a server makes a short one)", limit=NATURAL
    )

    def __post_init__(self) -> None:
        if self.task and (takes_image := self.task.startswith("i")) != bool(self.input_images):
            raise UsageError(f"--task {self.task} takes {'' if takes_image else 'no '}--input_images.")
