"""Every command and code block of the docs. Those that would download a model or install something are only read."""

import contextlib
import json
import re
import shlex
import subprocess
from pathlib import Path

import diffusers
import pytest
import torch
import yaml

import wrapper
from harness.server import Server
from tests import reference
from tests.cli.test_commands import command
from tests.tiny import CASES
from wrapper.cli import flags

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("[a-z]*/README.md"),
    *ROOT.glob("examples/*/README.md"),
]
SMALL = "height=32, width=32, num_inference_steps=6, max_sequence_length=6"


def blocks(language):
    found = (
        (page, text) for page in PAGES for text in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    )
    return [(str(page.relative_to(ROOT)), text) for page, text in found]


def cases(items):
    return [pytest.param(text, id=f"{page}:{number}") for number, (page, text) in enumerate(items)]


LINES = [(page, line) for page, text in blocks("sh") for line in text.splitlines() if line.strip()]
FOR_RANKS = [(page, text) for page, text in blocks("python") if "Pool(" not in text and "openai" not in text]


@contextlib.contextmanager
def inside(folder):
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        yield


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize("code", cases(FOR_RANKS))
def test_a_block_for_a_script_runs_on_two_ranks(ranks, code, clone):
    ranks.run_uninitialised(2, _run_block, code, clone)


def _run_block(code, folder):
    """A fragment gets what the text around it speaks of, and the tiny FLUX for any model."""
    code = re.sub(r'"[\w-]+/[\w.-]+"', '"examples/shapes"', code).replace('snow")', f'snow", {SMALL})')
    family = re.search(r"wrapper\.(\w+)\.\w+_xfuser", code)
    with inside(folder):
        pipe = CASES[family[1]].build() if family else diffusers.FluxPipeline.from_pretrained("examples/shapes")
        names = {"diffusers": diffusers, "torch": torch, "wrapper": wrapper, "pipe": pipe, "folder": "examples/shapes"}
        if "initialize(" not in code:
            names["world"] = wrapper.initialize()
        if "loss" in code:
            weight = torch.ones(2, requires_grad=True)
            names |= {"loss": weight.sum(), "trained_weights": [weight]}
        exec(code, names)


@pytest.mark.parametrize("code", cases([item for item in blocks("python") if "Pool(" in item[1]]))
def test_a_block_with_a_pool_runs(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(code, names := {})
    assert names["image"].size == (64, 64)


def test_the_server_answers_the_docs_requests(monkeypatch):
    monkeypatch.chdir(ROOT)
    (line,) = {line for _, line in LINES if line.startswith("dit-wrapper serve")}
    (request,) = [shlex.split(line) for _, line in LINES if line.startswith("curl")]
    (code,) = [text for _, text in blocks("python") if "openai" in text]
    with Server(*shlex.split(line)[2:]) as server:
        assert (
            request[2] == "--json" and server.send(request[1].partition(":8000")[2], json.loads(request[3]))[0] == 200
        )
        exec(code.replace(":8000", f":{server.port}"), names := {})
    assert names["png"].startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "line", cases([item for item in LINES if not item[1].startswith(("curl", "dit-wrapper serve"))])
)
def test_a_command(ranks, line, clone):
    program, *words = shlex.split(line, comments=True)
    if "dit-wrapper" in words:
        program, words = "dit-wrapper", words[words.index("dit-wrapper") + 1 :]
    if program == "dit-wrapper" and "examples/shapes" in words:
        assert ranks.run_uninitialised(2, _run_command, words, clone) == [0, 0] and list(clone.rglob("0*.png"))
    elif program == "dit-wrapper":
        flags.build_parser().parse_args(words[words[0] in flags.COMMANDS :])
    elif program == "torchrun":  # The scripts themselves run in test_scripts.py.
        script = (ROOT / words[1]).read_text()
        assert all(f'"{word}"' in script for word in words[2:] if word.startswith("--"))
    elif program == "make":
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
    else:
        extras = re.fullmatch(r"\.\[(.*)\]", words[1])[1].split(",")
        assert program == "pip" and all(f"\n{extra} =" in (ROOT / "setup.cfg").read_text() for extra in extras)


def _run_command(words, folder):
    with inside(folder):
        return command(*words)[0]


def test_the_list_of_flags_is_up_to_date():
    assert reference.PAGE.read_text() == reference.text(), "Run python -m tests.reference."


def test_the_manifests_flags_exist():
    text = (ROOT / "examples/leader_worker_set.yaml").read_text()
    pods = next(yaml.safe_load_all(text))["spec"]["leaderWorkerTemplate"]
    for role in ("leaderTemplate", "workerTemplate"):
        flags.build_parser().parse_args(
            [re.sub(r"\$\(\w+\)", "1", word) for word in pods[role]["spec"]["containers"][0]["args"]]
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
