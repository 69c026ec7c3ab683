"""The simulated card fails wherever a real one would."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from harness import ranks as rank_process
from tests.parity import error_of

pytestmark = pytest.mark.simulated


def _devices_do_not_mix():
    own = torch.ones(3, device=rank_process.world.device)
    for other in ("cpu", "cuda:5"):
        assert "Expected all tensors to be on the same device" in error_of(torch.add, own, torch.ones(3, device=other))
    assert "to numpy" in error_of(own.numpy)
    assert "No backend type associated with device type cpu" in error_of(dist.all_reduce, torch.ones(3))
    assert (own + torch.tensor(2.0)).tolist() == [3, 3, 3]


def _a_card_has_a_size_and_obeys_the_cap():
    from harness.card import driver

    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    with driver.changed(size=(before := torch.cuda.memory_allocated()) + 2000):
        held = allocate(1500)
        assert torch.cuda.memory_allocated() == before + 1500 and "out of memory" in error_of(allocate, 1000)
        del held
        allocate(1000)
        torch.cuda.set_per_process_memory_fraction((before + 500) / (before + 2000))
        message = error_of(allocate, 1000)
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "out of memory" in message


def _a_new_thread_starts_on_card_0_and_the_default_stream():
    def where():
        return torch.cuda.current_device(), torch.cuda.current_stream(rank_process.world.device).stream_id

    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor() as thread:
        assert thread.submit(where).result() == (0, 0) != where()


def _a_copy_on_another_stream_lands_late():
    source, target, side = torch.ones(8).pin_memory(), torch.zeros(8, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        assert "A race" in error_of(target.copy_, source, non_blocking=True)  # The zeros may still be on their way.
        side.wait_stream(torch.cuda.default_stream())
        target.copy_(source, non_blocking=True)
    assert target.isnan().all()
    torch.cuda.current_stream().wait_stream(side)
    assert target.tolist() == [1] * 8


def _copies_are_counted_and_have_rates():
    from harness.card import driver

    pageable = torch.ones(1000, dtype=torch.uint8)
    with driver.changed(pageable_rate=1e4), driver.counting() as counts:
        start = time.perf_counter()
        pageable.cuda()
        seconds = time.perf_counter() - start
        pageable[:300].pin_memory().cuda(non_blocking=True)[:20].cpu()
    assert (counts.pageable_to_card, counts.locked_to_card, counts.to_host) == (1000, 300, 20)
    assert counts.synchronisations == 2 and seconds >= 0.1


@pytest.mark.parametrize("layout", ["U2"])
@pytest.mark.parametrize(
    "check",
    [
        _devices_do_not_mix,
        _a_card_has_a_size_and_obeys_the_cap,
        _a_new_thread_starts_on_card_0_and_the_default_stream,
        _a_copy_on_another_stream_lands_late,
        _copies_are_counted_and_have_rates,
    ],
)
def test_it_behaves_as_a_card(ranks, layout, check):
    ranks.run(layout, check)
