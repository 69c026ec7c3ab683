"""Loading onto the host: the models that diffusers would give, with weights that no rank has a copy of."""

import gc
import os
from contextlib import contextmanager
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import wrapper
from harness import ranks as rank_process
from tests.memory import placed
from tests.parity import error_of, result_of
from tests.tiny import CASES
from wrapper.loading.checkpoint import Checkpoint
from wrapper.loading.pipelines import load_on_host
from wrapper.memory import shared
from wrapper.memory.tensors import checksum, plain_parts
from wrapper.plans.geometry import Demand
from wrapper.runtime.adapter import models_of


def backing_of(tensors):
    """The inode and the name of the file that each lies in. The inode is 0 for a process's own memory."""
    rows = [line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines()]
    ranges = [(range(*(int(end, 16) for end in row[0].split("-"))), int(row[4]), "".join(row[5:])) for row in rows]
    parts = [part for tensor in tensors for part in plain_parts(tensor)]
    return {next((inode, name) for span, inode, name in ranges if part.data_ptr() in span) for part in parts}


def _on_host(folder, dtype, **form):
    return load_on_host(Checkpoint(str(folder), dtype, **form), {}, torch.inf, Demand())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["flux-controlnet", "qwen", "wan-two-experts", "zimage", "sdxl"])
def test_every_weight_and_buffer_is_what_from_pretrained_gives(name, dtype, tmp_path):
    CASES[name].build().save_pretrained(tmp_path, max_shard_size="50KB")
    dtypes = {"default": dtype, "vae": torch.float32 if "wan" in name else dtype}
    ours = models_of(_on_host(tmp_path, dtype))
    theirs = models_of(diffusers.DiffusionPipeline.from_pretrained(tmp_path, torch_dtype=dtypes))
    assert ours.keys() == theirs.keys()
    for own, stock in ((ours[key], theirs[key]) for key in ours):
        tensors = [dict(model.named_parameters()) | dict(model.named_buffers()) for model in (own, stock)]
        torch.testing.assert_close(*tensors, rtol=0, atol=0)
        assert type(own) is type(stock) and not own.training
        assert all(inode for inode, _ in backing_of(own.parameters())), type(own)


def test_a_variant_and_weights_in_another_form(tmp_path):
    stock = CASES["sdxl"].build().to(torch.float16)
    stock.save_pretrained(tmp_path, variant="fp16")
    (tmp_path / "vae/diffusion_pytorch_model.fp16.safetensors").unlink()
    stock.vae.save_pretrained(tmp_path / "vae", variant="fp16", safe_serialization=False)
    pipe = _on_host(tmp_path, torch.float16, variant="fp16")
    torch.testing.assert_close(*(each.vae.state_dict() | each.unet.state_dict() for each in (pipe, stock)))
    assert all(file.endswith("fp16.safetensors") for _, file in backing_of(pipe.unet.parameters()))


@pytest.mark.parametrize("layout", ["D2xU2"])
def test_all_replicas_share_one_copy_and_an_edit_stays_a_ranks_own(ranks, layout, tmp_path):
    CASES["flux"].build().save_pretrained(tmp_path)
    results = ranks.run(layout, _shared_and_edited, tmp_path)
    (((_, file),), _, _), *_ = results
    assert "memfd:dit-wrapper" in file and all(backing == results[0][0] for backing, _, _ in results)
    assert [(is_edited, held) for _, is_edited, held in results] == [(True, []), (False, []), (False, []), (False, [])]


def _shared_and_edited(folder):
    model = _on_host(folder, torch.bfloat16).transformer
    if rank_process.world.rank == 0:
        model.proj_out.weight.data.zero_()
    torch.distributed.barrier()
    found = backing_of(model.parameters()), not model.proj_out.weight.any()
    del model
    gc.collect()
    links = [os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()]
    return *found, [link for link in links if any(name.split()[0] in link for _, name in found[0])]


def test_a_rank_that_is_killed_while_it_casts_leaves_its_weight_to_the_others(ranks):
    assert ranks.run("U2", _killed_while_casting) == [rank_process.KILLED, [1.0, 2.0]]


def _killed_while_casting():
    @contextmanager
    def make(name):
        if rank_process.world.rank == 0 and name == "2":
            torch.distributed.barrier()
            torch.distributed.barrier()
            rank_process.die()
        yield torch.full((3,), float(name))

    if rank_process.world.rank == 1:
        torch.distributed.barrier()
        open_together = shared._open_together
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                shared, "_open_together", lambda *args: (open_together(*args), torch.distributed.barrier())[0]
            )
            return _first_numbers(make)
    return _first_numbers(make)


def _first_numbers(make):
    forms = {name: torch.empty(3, dtype=torch.bfloat16, device="meta") for name in "12"}
    return [float(tensor[0]) for tensor in shared.shared_tensors("a test", forms, make).values()]


@pytest.mark.parametrize("layout", ["U1"])
def test_a_file_that_is_written_over_is_never_read(ranks, layout, tmp_path):
    CASES["flux"].build().save_pretrained(tmp_path)
    assert "has been written over" in ranks.run(layout, _written_over, tmp_path)[0]


def _written_over(folder):
    pipe = wrapper.load_pipeline(
        folder, dtype=torch.float32, memory_limit="auto", pipeline_class=diffusers.FluxPipeline
    )
    result_of("flux", pipe)
    file = folder / "transformer/diffusion_pytorch_model.safetensors"
    save_file({name: 2 * weight for name, weight in load_file(file).items()}, folder / "other", {"format": "pt"})
    file.write_bytes((folder / "other").read_bytes())
    return error_of(result_of, "flux", pipe, height=32)


@pytest.mark.cards
@pytest.mark.parametrize("layout", ["U2"])
def test_a_call_during_which_a_file_is_written_over_raises(ranks, layout, tmp_path):
    placed.build("flux").save_pretrained(tmp_path)
    assert all("has been written over" in text for text in ranks.run(layout, _written_over_in_a_call, tmp_path))


@placed.only_weights_count()
def _written_over_in_a_call(folder):
    def write_over(pipe, step, timestep, tensors):
        with (folder / "transformer/diffusion_pytorch_model.safetensors").open("r+b") as file:
            file.seek(-1000, os.SEEK_END), file.write(bytes(1000))
        return tensors

    return error_of(result_of, "flux", placed.load("flux", folder, "streamed"), callback_on_step_end=write_over)


def test_the_checksum_sees_two_rows_change_places():
    weight = torch.randn(64, 1021, generator=torch.Generator().manual_seed(0))
    for rows in ([1, 0, *range(2, 64)], [2, 1, 0, *range(3, 64)]):
        assert checksum(weight[rows]) != checksum(weight) == checksum(weight.clone())
