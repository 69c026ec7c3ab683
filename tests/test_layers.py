"""Each part of the package imports only parts that come before it, or that share its line."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "wrapper"
LAYERS = [
    "errors compat costs degrees reports processes screen hub aliases traits refused",
    "devices",
    "distributed",
    "attention",
    "plans",
    "runtime spatial",
    "consistency",
    "wrapping",
    "cache memory",
    "flux qwen wan zimage cogvideox mochi sdxl models families",
    "checker loading",
    "pool",
    "inputs",
    "results",
    "engine",
    "server client doctor",
    "cli",
]
HEIGHTS = {part: height for height, line in enumerate(LAYERS) for part in line.split()}


def imports():
    """The file, its part, and each module that it imports, with our own named from the package down."""
    for file in PACKAGE.rglob("*.py"):
        place = file.relative_to(PACKAGE).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_text())) if place != ("__init__",) else ():
            if isinstance(node, ast.Import):
                yield from ((file, place[0], alias.name, False) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                names = [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
                names += [node.module] if node.module else []
                for name in names:
                    yield (
                        file,
                        place[0],
                        ".".join([*place[: -node.level], name]) if node.level else name,
                        node.level > 0,
                    )


def test_no_part_imports_one_above_it():
    upwards = [
        (str(file), name)
        for file, part, name, is_ours in imports()
        if is_ours and HEIGHTS[name.partition(".")[0]] > HEIGHTS[part]
    ]
    assert upwards == []


def test_only_the_command_knows_argparse():
    assert {part for _, part, name, _ in imports() if name == "argparse"} == {"cli"}


def test_no_file_imports_itself_by_way_of_others():
    needs = defaultdict(set)
    for file, _, name, is_ours in imports():
        if is_ours:
            needs[".".join(file.relative_to(PACKAGE).with_suffix("").parts)].add(name)
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order.index("runtime.forward") < order.index("runtime.generation")


def test_only_the_device_layer_names_cuda():
    """Comments and docstrings may give it as a reason."""
    found = []
    for file in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("devices/*.py")):
        tree = ast.parse(file.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in set(ast.walk(tree)) - docstrings:
            word = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "value", None)
            if isinstance(word, str) and re.search(r"cuda|nccl|^cudnn$|^accelerator$", word, re.IGNORECASE):
                found.append((file.name, word))
    assert found == [("xdit.py", "cudnn")]  # xDiT's name for one of diffusers' backends
