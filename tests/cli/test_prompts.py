from collections import namedtuple
from unittest.mock import patch

import pytest

from wrapper.cli import requests
from wrapper.cli.options import parse
from wrapper.inputs import tables

Prompt = namedtuple("Prompt", "prompt negative_prompt seed")

PLAIN = [Prompt("a café, at night", None, 42), Prompt('a "red" fox', None, 42)]
FULL = [Prompt("a café, at night", "dull", 7), Prompt('a "red" fox', None, 42)]
TABLE = 'prompt,negative_prompt,seed\n"a café, at night",dull,7\n"a ""red"" fox",,\n'
MARKDOWN = """# Ideas

| **Prompt** | Negative prompt | Seed |
|:--|---|--:|
| a café, at night | dull | 7 |
| a "red" fox | | |
"""
JOINED = '\ufeffprompt,seed,negative_prompt\n"a café, at night",7,dull\n\ufeffby,Prompt\nme,"a ""red"" fox"'


def read(tmp_path, name, content, *more):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    rows, _ = requests.read_requests(parse(["--model", "a/b", "--dataset_path", str(tmp_path / name), *more]))
    return [Prompt(*row[:3]) for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", 'a café, at night\na "red" fox', PLAIN),
        ("P.TXT", '\ufeff\r\n a café, at night \r\n\r\na "red" fox\r', PLAIN),
        ("p.txt", 'a café, at night\r\na "red" fox\r\n'.encode("utf-16"), PLAIN),
        ("p.txt", '```text\r\na\xa0café, at night\r\na "red" fox\r\n```', PLAIN),
        ("p.csv", TABLE, FULL),
        ("p.csv", "```csv\n" + TABLE.replace("dull", "dull\xa0") + "```\n", FULL),
        ("p.csv", 'My prompts,,\n\n' + TABLE.replace("7", "7.0") + ",,\nprompt,negative_prompt,seed\n", FULL),
        ("p.csv", 'sep=;\nSeed;"Prompt";Negative Prompt;note\n7;a café, at night;dull;x\n;"a ""red"" fox"\n', FULL),
        ("p.tsv", 'prompt\tnegative-prompt\tseed\na café, at night\tdull\t7\na "red" fox\n'.encode("utf-16"), FULL),
        ("p.csv", 'prompt\na café, at night\n"a ""red"" fox"\n', PLAIN),
        ("p.csv", ',prompt\n0,"a café, at night"\n1,"a ""red"" fox"\n', PLAIN),
        ("p.csv", 'prompt,kind\n"a café, at night",prompt\n"a ""red"" fox",prompt\n', PLAIN),
        ("p.md", MARKDOWN, FULL),
        ("p.txt", MARKDOWN, FULL),
        ("p.csv", '| Prompt |\n|---|\n| a café, at night |\n| a "red" fox |', PLAIN),
        ("p.csv", JOINED, FULL),
        ("p.txt", '\ufeffa café, at night\n\ufeffa "red" fox\n', PLAIN),
        ("p.jsonl", '{"prompt": "a café, at night", "negative_prompt": "dull", "seed": 7}\n\n"a \\"red\\" fox"', FULL),
    ],
)  # fmt: skip
def test_files_as_people_save_them(tmp_path, name, content, expected):
    assert read(tmp_path, name, content) == expected


@pytest.mark.parametrize("texts", [['"Open" on a door', "an ox"], ['"Open', "an ox", 'a nail of 5"'], ['"', "a | b"]])
def test_a_tsv_whose_prompt_begins_with_a_quotation_mark(tmp_path, texts):
    content = "prompt\tseed\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [row.prompt for row in read(tmp_path, "p.tsv", content)] == texts


def test_another_encoding_when_it_is_named(tmp_path):
    content = TABLE.encode("cp1252")
    assert read(tmp_path, "p.csv", content, "--dataset_encoding", "windows-1252") == FULL
    with pytest.raises(ValueError, match=r"line 2: This is not utf-8.*--dataset_encoding"):
        read(tmp_path, "p.csv", content)
    with pytest.raises(ValueError, match="is unknown"):
        read(tmp_path, "p.csv", content, "--dataset_encoding", "runes")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.csv", 'prompt,seed\n"two\nlines",1\na cat, asleep,2\n', "line 4: There are more cells"),
        ("p.csv", "prompt,seed\na cat,1.2E+11\n", "line 2: `seed` must be a whole number"),
        ("p.csv", "prompt,seed\n,3\n", "line 2: There is no `prompt`"),
        ("p.csv", 'prompt,seed\na,1\n"a cat,1\nox,2\n', "line 3: The quotes do not pair up"),
        ("p.csv", "a cat\nan ox\n", "No column is named `prompt`"),
        ("p.csv", "prompt,Prompt\na,b\n", "line 1: Two columns"),
        ("p.jsonl", '"a"\n{"prompt": "b",}\n', "line 2: Each line must be JSON"),
        ("p.jsonl", '{"prompt": ["a"]}', "line 1: `prompt` must be plain text"),
        ("p.txt", "a cat\n".encode("utf-16-le"), "line 1: `prompt` must be plain text"),
        ("p.csv", "prompt,\na fox, in snow\n", "line 2: There are more cells than named columns"),
        ("p.csv", "prompt\na\ufeffprompt\nb", "line 2: A second file begins within this line"),
        ("p.jsonl", '"a"\n"\\ud83d"', "line 2: `prompt` has .*, which is half of a character"),
        pytest.param("p.csv", f"prompt,seed\n{'a' * 2**20},1", "line 2: `prompt` has 1,048,576 characters", id="long"),
        pytest.param(
            "p.csv", f'prompt,seed\n"{"a, " * 2**18}",1', "line 2: A cell is over the limit", id="long and quoted"
        ),
        ("p.csv", f"prompt,seed\na,{2**64}", "line 2: `seed` must be at most 18,446,744,073,709,551,615"),
        ("p.txt", "\n \n", "has no prompts"),
        ("p.xlsx", "PK", "whose name ends in one of"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, expected):
    with pytest.raises(ValueError, match=expected):
        read(tmp_path, name, content)


def test_a_seed_depends_only_on_how_often_the_prompt_came_before(tmp_path):
    assert [row.seed for row in read(tmp_path, "p.txt", "a\nb\na\nc\na\n", "--seed", "5")] == [5, 5, 6, 5, 7]


def test_the_size_limits(tmp_path):
    content = "".join(f"prompt number {number}\n" for number in range(100_000))
    assert len(read(tmp_path, "p.txt", content)) == 100_000
    for module, limit in ((requests, "MOST_REQUESTS"), (tables, "MOST_BYTES")):
        with patch.object(module, limit, 99_999), pytest.raises(ValueError, match="over the limit"):
            read(tmp_path, "p.txt", content)
