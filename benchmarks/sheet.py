"""The time and memory that a million rows take before any work starts."""

import resource
import tempfile
import time
from pathlib import Path

from benchmarks import saved
from wrapper.cli.options import parse
from wrapper.cli.requests import read_requests
from wrapper.results.records import Recipe

ROWS = 1_000_000


def main():
    with tempfile.TemporaryDirectory() as folder:
        with (sheet := Path(folder, "prompts.csv")).open("w") as file:
            file.write("prompt,negative_prompt,seed\n")
            file.writelines(
                f"a photograph of a red fox in deep snow at dusk number {row},dull,{row}\n" for row in range(ROWS)
            )
        options = parse(["--model", "a/b", "--dataset_path", str(sheet), "--output_directory", folder])
        start = time.perf_counter()
        requests, recipe = (
            read_requests(options)[0],
            Recipe({"model": "a/b", "dtype": "bfloat16"}, {}, {"a/b": "0" * 40}),
        )
        assert len({recipe.fingerprint(each.prompt, each.negative_prompt, each.seed) for each in requests}) == ROWS
    results = {"seconds": time.perf_counter() - start, "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}
    print(results)
    saved.update("sheet", results)


if __name__ == "__main__":
    main()
