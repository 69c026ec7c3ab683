"""Each part of the package imports only parts that come before it, or that share its line."""

import ast
import graphlib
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
    "checker",
    "pool",
    "inputs",
    "results",
    "engine",
    "server client",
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
