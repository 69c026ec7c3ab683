"""The family folders' scripts, on tiny pipelines saved to disk, and the installed package under torchrun."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import PIL.Image
import pytest
from torch.nn.modules.module import register_module_forward_pre_hook

import wrapper
from harness import forks
from harness.server import Server
from tests.tiny import CASES, FAMILIES

ROOT = Path(__file__).parents[1]
FRAMES = {"wan": 5, "cogvideox": 9, "mochi": 7}


def script_arguments(name, folder, output):
    arguments = ["--model", folder, "--output", output, "--prompt", "a fox", "--negative-prompt", "dull"]
    arguments += ["--height", 80, "--width", 48, "--steps", 2]
    arguments += ["--true-cfg-scale" if name in ("flux", "qwen") else "--guidance-scale", 3]
    return [str(item) for item in arguments + (["--frames", FRAMES[name]] if name in FRAMES else [])]


def run_script(name, arguments):
    """The pixels that the script saves, before lossy coding, and the tokens that this rank's queries were made of."""
    queries, tokens = set(), []

    @wrapper.tokenwise
    def count(module, args):
        if hasattr(module, "processor") and hasattr(module, "to_q"):
            queries.add(module.to_q)
        elif module in queries:
            tokens.append(args[0].shape[:-1].numel())

    with patch.object(sys, "argv", ["generate.py", *arguments]), register_module_forward_pre_hook(count):
        names = runpy.run_path(
            str(ROOT / ("" if name in FAMILIES else "examples") / name / "generate.py"), run_name="__main__"
        )
    result = np.asarray(names["video" if name in FRAMES else "image"])
    return result.astype(int) if result.dtype == np.uint8 else 255 * result, sum(tokens)


def pixels(path):
    if path.suffix == ".png":
        return np.asarray(PIL.Image.open(path))
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


@pytest.mark.parametrize("name", [*FAMILIES, "cogvideox", "mochi", "sdxl"])
def test_a_script_saves_on_two_ranks_what_it_saves_on_one(ranks, name, tmp_path):
    settings = {"max_text_seq_length": 226} if name == "cogvideox" else {}
    CASES[name].build(**settings).save_pretrained(tmp_path / "model")
    one, two = (tmp_path / f"{count}.{'mp4' if name in FRAMES else 'png'}" for count in (1, 2))
    ((alone, all_tokens),) = ranks.run_uninitialised(
        1, run_script, name, script_arguments(name, tmp_path / "model", one)
    )
    arguments = [*script_arguments(name, tmp_path / "model", two), "--cfg-degree=2"]
    (divided, tokens), _ = ranks.run_uninitialised(2, run_script, name, arguments)
    assert 0 < tokens < 0.75 * all_tokens
    assert pixels(two).shape == ((FRAMES[name], 80, 48, 3) if name in FRAMES else (80, 48, 3))
    assert pixels(two).std() > 1
    # The scripts run in bf16, where only the split of guidance can be asked to match to a level or so.
    assert np.abs(divided - alone).mean() < 1


@pytest.mark.parametrize(
    ("source", "every_way"),
    [("wheel", False), *(pytest.param(source, True, marks=pytest.mark.exhaustive) for source in ("wheel", "git"))],
)
def test_installed_outside_the_checkout(source, every_way, tmp_path):
    copy, site = tmp_path / "source", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "htmlcov")
    shutil.copytree(ROOT, copy, ignore=ignored)
    # Coverage has to stay off: it would report the installed copy as a second, untested package.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("COVERAGE")} | forks.COLD

    def run(*command, cwd=tmp_path, **variables):
        done = subprocess.run(
            [str(word) for word in command],
            cwd=cwd,
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    pip = (sys.executable, "-m", "pip")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", copy)
        (target,) = tmp_path.glob("*.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
            run("git", *command, cwd=copy)
        target = f"git+{copy.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, target)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} - {"__pycache__"} == {
        "wrapper",
        "dit_wrapper.py",
        "bin",
    }
    assert run(sys.executable, "-c", "import wrapper; print(wrapper.__file__)", PYTHONPATH=str(site)).startswith(
        str(site)
    )

    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/shapes").symlink_to(ROOT / "examples/shapes")
    environment["PYTHONPATH"], readme = str(site), (ROOT / "README.md").read_text()
    script, pool = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    (tmp_path / "script.py").write_text(script + 'image.save(f"script{world.rank}.png")')
    (tmp_path / "pool.py").write_text(pool + 'image.save("pool.png")')
    torchrun = (sys.executable, shutil.copy(ROOT / "harness/torchrun.py", tmp_path), "--nproc_per_node=2")
    run(*torchrun, "script.py")
    command, server = (
        shlex.split(line)[1:] for line in re.findall(r"^dit-wrapper .*examples/shapes.*", readme, re.MULTILINE)
    )
    assert "Ulysses 2" in run(*torchrun, "--no-python", site / "bin/dit-wrapper", *command, "--output_directory=joined")
    pictures = [tmp_path / "script0.png", tmp_path / "script1.png", *tmp_path.glob("joined/0*")]
    if every_way:  # These take a minute more, and other tests start the same ranks from the checkout.
        run(sys.executable, "pool.py")
        run(site / "bin/dit-wrapper", *command)
        with Server(*server[1:], program=site / "bin/dit-wrapper", cwd=tmp_path, env=environment) as running:
            running.draw("a red circle on white").save(tmp_path / "served.png")
        pictures += [tmp_path / "pool.png", tmp_path / "served.png", *tmp_path.glob("0*")]
    assert [pixels(path).shape for path in pictures] == [(64, 64, 3)] * (6 if every_way else 3)


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys, wrapper; assert not {'torch', 'diffusers', 'xfuser'} & set(sys.modules); wrapper.nothing"
    assert (
        "has no attribute 'nothing'"
        in subprocess.run(
            [sys.executable, "-c", code], env=os.environ | forks.COLD, capture_output=True, text=True
        ).stderr
    )
