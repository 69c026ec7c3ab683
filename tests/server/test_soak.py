"""500 mixed requests from 8 clients, with three killed ranks among them."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import diffusers
import openai
import psutil
import pytest

from harness.server import decoded
from tests.server.running import FOREVER, as_file, is_same
from tests.server.test_images import begin, stock
from tests.tiny import CASES
from tests.tiny.parts import picture

REQUESTS, CLIENTS, KILLS = 500, 8, (100, 250, 400)
SIZES = ((80, 48), (32, 64), (48, 48))


def one_request(server, number, pictures):
    """What came of it."""
    chance = random.Random(number)
    kind = chance.choices(["plain", "streamed", "edit", "bad", "too large", "left"], [10, 2, 2, 2, 1, 2])[0]
    height, width = chance.choice(SIZES)
    fields = {"prompt": f"cat {number}", "size": f"{width}x{height}", "extra_body": {"seed": number}}
    if kind == "left":
        with begin(server, {"prompt": "a", **FOREVER}):
            time.sleep(chance.random() / 4)
        return kind
    while True:
        try:
            if kind == "edit":
                reply = server.client.images.edit(image=as_file(picture(height, width, number)), **fields).data[0]
            elif kind == "streamed":
                *_, reply = server.client.images.generate(**fields, stream=True, partial_images=1)
            else:
                changes = {"bad": {"n": 99}, "too large": {"prompt": "too large"}}.get(kind, {})
                reply = server.client.images.generate(**fields | changes).data[0]
        except openai.RateLimitError:
            time.sleep(0.1)
            continue
        except openai.APIError as error:
            assert error.code in ("rank_failed", {"bad": "invalid_value", "too large": "out_of_memory"}.get(kind)), (
                error
            )
            return error.code
        assert kind not in ("bad", "too large")
        pictures[number] = kind, height, width, decoded(reply.b64_json)
        return "picture"


def footprint(server):
    process = psutil.Process(server.process.pid)
    ranks = server.ranks()
    return [(each.memory_info().rss / 2**20, each.num_fds()) for each in (process, *ranks)]


@pytest.mark.exhaustive
def test_soak_of_the_server(server):
    pictures, lock = {}, threading.Lock()

    def request(number):
        if number in KILLS:
            with lock:
                server.wait_until("ready")
                server.ranks()[number % 2].kill()
        return one_request(server, number, pictures)

    outcomes, footprints = Counter(), []
    for numbers in (range(80), range(80, REQUESTS)):
        with ThreadPoolExecutor(CLIENTS) as clients:
            outcomes.update(clients.map(request, numbers))
        server.wait_for_requests(0)
        server.client.close(), time.sleep(1)
        server.client = server.client.with_options(http_client=openai.DefaultHttpxClient())
        footprints.append(footprint(server))
    print(dict(outcomes), *footprints, sep="\n")
    assert outcomes["rank_failed"] <= len(KILLS) == server.metric("dit_wrapper_rank_restarts")
    for (memory, descriptors), (later_memory, later_descriptors) in zip(*footprints, strict=True):
        assert later_memory < memory + 30 and later_descriptors <= descriptors + 2
    pipe = CASES["flux"].build()
    editor = diffusers.FluxImg2ImgPipeline(**pipe.components)
    for number, (kind, height, width, served) in pictures.items():
        own = {"pipe": editor, "image": picture(height, width, number)} if kind == "edit" else {"pipe": pipe}
        assert is_same(served, stock(f"cat {number}", number, height=height, width=width, **own)), number
