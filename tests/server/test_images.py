"""One server on two ranks, driven by OpenAI's own client."""

import base64
import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import openai
import PIL.Image
import pytest
import torch

import wrapper
from harness.server import KEY, Server, decoded, until
from tests.cli.test_commands import generate
from tests.server.drawn import assert_no_500
from tests.server.running import FAULTS, FOREVER, SIZE, as_file, is_same, without_paths
from tests.tiny import CASES
from tests.tiny.parts import half_mask, picture
from wrapper.results.stages import STAGES

CALL = {"height": 80, "width": 48, "num_inference_steps": 3, "max_sequence_length": 8}


def stock(prompt="a cat", seed=0, pipe=None, **changes):
    pipe = pipe or CASES["flux"].build()
    torch.manual_seed(seed)
    return pipe(prompt=prompt, **CALL | changes, generator=torch.Generator().manual_seed(seed)).images[0]


def test_health_answers_while_it_loads_and_the_start_is_quiet(server, flux):
    assert server.statuses[0] == "loading" and server.statuses[-1] == "ready"
    lines = [line for line in server.output().split("\n") if line and not line.startswith(("Loading", "Placement"))]
    assert "Loading" in server.output() and " on 2 x " in server.output()
    assert lines == ["Layout: Ulysses 2", f"Ready at {server.address}/v1"]
    assert [model.id for model in server.client.models.list()] == ["flux", "a", "b"]
    assert server.client.models.retrieve("flux").id == "flux"
    assert server.send("/v1/models/other")[0] == server.send("/v1/nothing")[0] == 404


def test_the_stages_are_in_a_header_and_in_the_metrics(server):
    before = (
        server.metric('dit_wrapper_stage_seconds_count{stage="decoding"}')
        if "decoding" in server.send("/metrics")[2]
        else 0
    )
    timing = server.send("/v1/images/generations", {"prompt": "a cat"})[1]["Server-Timing"]
    stages = dict(item.split(";dur=") for item in timing.split(", "))
    assert tuple(stages) == STAGES and float(stages["denoising"]) > 0
    assert server.metric('dit_wrapper_stage_seconds_count{stage="decoding"}') == before + 1


def test_a_result_and_its_record_are_those_of_generate(server, ranks, flux, tmp_path):
    words = ["--model", flux / "flux", *SIZE, "--prompt", "a café", "--seed", 7, "--guidance_scale", 2, "--width", 64]
    (path,), _ = generate(ranks, 2, tmp_path, *words, "--ulysses_degree", 2, "--plan", shutil.copy(FAULTS, flux))
    ranks.close()  # The plan has changed a class in them.
    served = server.draw("a café", seed=7, guidance_scale=2, size="64x80")
    assert is_same(served, PIL.Image.open(path))
    assert json.loads(served.text["Comment"]) == without_paths(json.loads(PIL.Image.open(path).text["Comment"]), flux)


def test_several_results_each_with_its_seed_and_in_another_format(server):
    reply = server.client.images.generate(prompt="a cat", n=2, response_format="url", extra_body={"seed": 3})
    assert all(is_same(decoded(item.url.partition(",")[2]), stock(seed=item.seed)) for item in reply.data)
    assert [item.seed for item in reply.data] == [3, 4] and reply.size == "48x80"
    assert not is_same(server.draw(), server.draw())
    webp = server.draw(output_format="webp", output_compression=50, seed=1)
    assert webp.format == "WEBP" and json.loads(webp.getexif()[270])["flags"]["seed"] == 1


def test_what_open_webui_and_librechat_send(server):
    web_ui = {"model": "dall-e-2", "prompt": "a cat", "n": 1, "size": "64x32", "response_format": "b64_json"}
    libre = {"model": "gpt-image-1", "prompt": "a cat", "n": 1, "output_format": "jpeg", "output_compression": None}
    libre |= dict.fromkeys(("size", "quality", "background"), "auto")
    replies = [server.send("/v1/images/generations?api-version=1", body)[2] for body in (web_ui, libre)]
    pictures = [decoded(reply["data"][0]["b64_json"]) for reply in replies]
    assert [(item.format, item.size) for item in pictures] == [("PNG", (64, 32)), ("JPEG", (48, 80))]
    edit = server.client.images.edit(
        image=[as_file(picture(80, 48))], prompt="a", quality="auto", size="auto", model="gpt-image-1"
    )
    assert decoded(edit.data[0].b64_json).size == (48, 80)


def test_edits_as_a_form_and_as_json_with_openais_mask(server):
    photo, mask, parts = picture(80, 48), half_mask(80, 48), CASES["flux"].build().components
    clear = photo.convert("RGBA")
    clear.putalpha(PIL.Image.fromarray(255 - np.asarray(mask)))
    fields = {"seed": 5, "strength": 0.7}
    reply = server.client.images.edit(image=as_file(photo), mask=as_file(clear), prompt="a cat", extra_body=fields)
    inpainted = stock(seed=5, pipe=diffusers.FluxInpaintPipeline(**parts), image=photo, mask_image=mask, strength=0.7)
    assert is_same(decoded(reply.data[0].b64_json), inpainted)
    address = "data:image/png;base64," + base64.b64encode(as_file(photo)[1]).decode()
    reply = server.send("/v1/images/edits", {"prompt": "a cat", "images": [{"image_url": address}], **fields})[2]
    redrawn = stock(seed=5, pipe=diffusers.FluxImg2ImgPipeline(**parts), image=photo, strength=0.7)
    assert is_same(decoded(reply["data"][0]["b64_json"]), redrawn)


def test_a_pictures_transparent_part_is_all_that_is_redrawn(server):
    clear, mask = picture(80, 48).convert("RGBA"), half_mask(80, 48)
    clear.putalpha(PIL.Image.fromarray(255 - np.asarray(mask)))
    reply = server.client.images.edit(image=as_file(clear), prompt="a cat", extra_body={"seed": 5})
    shown, pipe = picture(80, 48), diffusers.FluxInpaintPipeline(**CASES["flux"].build().components)
    shown.paste("white", mask=mask)
    assert is_same(decoded(reply.data[0].b64_json), stock(seed=5, pipe=pipe, image=shown, mask_image=mask, strength=1))


def test_a_mask_is_turned_with_its_photo(server):
    def edited(photo, mask, **saving):
        files = {name: as_file(item, **saving) for name, item in (("image", photo), ("mask", mask))}
        return decoded(server.client.images.edit(**files, prompt="a", extra_body={"seed": 0}).data[0].b64_json)

    photo, mask, exif = picture(80, 48), PIL.Image.new("LA", (48, 80)), PIL.Image.Exif()
    mask.putalpha(half_mask(80, 48))
    exif[274] = 6
    assert is_same(edited(*(item.rotate(90, expand=True) for item in (photo, mask)), exif=exif), edited(photo, mask))


def test_an_edit_with_no_size_has_its_pictures_shape(server):
    for (height, width), expected in {(32, 96): (96, 32), (320, 960): (112, 32)}.items():
        reply = server.client.images.edit(image=as_file(picture(height, width)), prompt="a")
        assert decoded(reply.data[0].b64_json).size == expected
    with pytest.raises(openai.BadRequestError, match="takes one picture for each result, and was given 2"):
        server.client.images.edit(image=[as_file(picture(80, 48))] * 2, prompt="a")


def test_no_record_or_error_has_a_path_of_the_server(server, flux):
    record = json.loads(server.draw("/a/cat", lora="a").text["Comment"])
    assert record["flags"].pop("prompt") == "/a/cat" and "/" not in json.dumps(record)
    status, _, body = server.send("/v1/images/generations", {"prompt": "damaged"})
    assert (status, body["error"]["message"]) == (500, "OSError: __init__.py and flux/vae cannot be read.")


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_a_long_prompts_record_is_whole_in_any_format(server, kind):
    served = server.draw("狐" * 11_000, output_format=kind)
    assert json.loads(served.getexif()[270])["flags"]["prompt"] == "狐" * 11_000 and np.asarray(served).std() > 0


def test_partial_images_settle_at_the_results_size_and_leave_the_result_as_it_is(server):
    fields = {"seed": 0, "num_inference_steps": 12}
    events = list(server.client.images.generate(prompt="a cat", stream=True, partial_images=3, extra_body=fields))
    assert [event.type for event in events] == ["image_generation.partial_image"] * 3 + ["image_generation.completed"]
    *partials, last = (np.asarray(decoded(event.b64_json)).astype(float) for event in events)
    assert is_same(last, stock(num_inference_steps=12)) and events[2].partial_image_index == 2
    # A random VAE has no colours to find, so test_previews.py compares them with the result on a trained one.
    first, second = (np.abs(partial - partials[-1]).mean() for partial in partials[:2])
    assert first > second > 0 and partials[0].shape == last.shape
    edit = server.client.images.edit(image=as_file(picture(80, 48)), prompt="a", stream=True, partial_images=1)
    assert [event.type for event in edit] == ["image_edit.partial_image", "image_edit.completed"]
    with pytest.raises(openai.APIError, match="out of memory"):
        list(server.client.images.generate(prompt="too large", stream=True))


def test_each_request_chooses_its_loras(server, flux):
    def with_loras(**scales):
        pipe = CASES["flux"].build()
        for name in scales:
            pipe.load_lora_weights(flux / f"{name}.safetensors", adapter_name=name)
        if scales:
            pipe.set_adapters(list(scales), list(scales.values()))
        return stock(pipe=pipe)

    both = ["a", {"name": "b", "scale": 0.5}]
    expected = [with_loras(a=1), with_loras(a=1, b=0.5), with_loras(), with_loras(a=1)]
    assert all(map(is_same, [server.draw(seed=0, lora=lora) for lora in ("a", both, None, ["a"])], expected))
    assert not is_same(*expected[:2]) and not is_same(*expected[2:])
    assert is_same(server.draw(seed=0, model="a"), expected[0]) and is_same(
        server.draw(seed=0, model="flux"), expected[2]
    )
    assert is_same(server.draw(seed=0, model="a", lora=both[1]), expected[1])
    form = {"image": as_file(picture(80, 48)), "prompt": "a"}
    spellings = ({"name": "b", "scale": 0.5}, [{"name": "b", "scale": 0.5}], '{"name": "b", "scale": 0.5}')
    for lora in spellings:
        edited = decoded(server.client.images.edit(**form, extra_body={"lora": lora}).data[0].b64_json)
        assert json.loads(edited.text["Comment"])["flags"]["lora_scale"] == [0.5]


def test_two_loras_in_a_form_keep_their_own_scales(server):
    form, both = (
        {"image": as_file(picture(80, 48)), "prompt": "a"},
        [{"name": "a", "scale": 2}, {"name": "b", "scale": 0.5}],
    )
    edited = decoded(server.client.images.edit(**form, extra_body={"lora": both}).data[0].b64_json)
    assert json.loads(edited.text["Comment"])["flags"]["lora_scale"] == [2, 0.5]
    with pytest.raises(openai.BadRequestError, match="a form cannot say which"):
        server.client.images.edit(**form, extra_body={"lora": [{"name": "a"}, both[1]]})


def test_a_request_chooses_its_scheduler_and_its_cache_for_itself_alone(server):
    pipe, steps = CASES["flux"].build(), {"num_inference_steps": 6}
    cached = server.draw(seed=0, cache_method="fbcache", cache_config={"threshold": 9}, **steps)
    assert is_same(cached, stock(pipe=wrapper.enable_cache(pipe, wrapper.FirstBlockCache(threshold=9)), **steps))
    wrapper.disable_cache(pipe).scheduler = pipe.scheduler.from_config(pipe.scheduler.config, shift=4.0)
    own = {"scheduler": "FlowMatchEulerDiscreteScheduler", "scheduler_config": {"shift": 4}}
    assert is_same(server.draw(seed=0, **own), stock(pipe=pipe))
    assert is_same(plain := server.draw(seed=0, **steps), stock(**steps)) and not is_same(plain, cached)


def test_json_as_curl_sends_it_gets_its_picture_an_id_and_a_line_in_the_log(server):
    body, as_a_form = {"prompt": "my secret", "size": "32X32"}, {"Content-Type": "application/x-www-form-urlencoded"}
    status, headers, reply = server.send("/v1/images/generations", body, **as_a_form)
    assert (status, reply["size"]) == (200, "32x32")
    until(lambda: f"{headers['x-request-id']} POST /v1/images/generations 200" in server.output(), 10)
    assert "my secret" not in server.output()
    routes = server.send("/openapi.json")[2]["paths"]
    fields = routes["/v1/images/edits"]["post"]["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert fields.keys() >= {"image", "control_image", "guidance_scale", "cache_method"} and "$defs" not in str(routes)


def test_slow_uploads_take_no_place_in_the_queue(server):
    connections = [begin(server, {"prompt": "a"}, length=10**6) for _ in range(17)]
    server.wait_for_requests(17)
    assert is_same(server.draw(seed=0), stock())
    for connection in connections:
        connection.close()
    server.wait_for_requests(0)


def test_no_drawn_body_gets_a_500(server):
    assert_no_500(server, ["/v1/images/generations", "/v1/images/edits", "/v1/videos"])


def test_clients_at_once_each_get_their_own(server):
    with ThreadPoolExecutor(5) as threads:
        served = list(threads.map(lambda seed: server.draw(f"cat {seed}", seed=seed), range(5)))
    assert all(is_same(item, stock(f"cat {seed}", seed)) for seed, item in enumerate(served))


@pytest.mark.parametrize(
    ("route", "fields", "status", "param"),
    [
        ("generations", {"prompt": None}, 400, "prompt"),
        ("generations", {"prompt": "a" * 40_000}, 400, "prompt"),
        ("generations", {"prompt": "\ud83d"}, 400, "prompt"),
        ("generations", {"n": 20}, 400, "n"),
        ("generations", {"size": "4096x4096"}, 400, "size"),
        ("generations", {"size": "1x1"}, 400, "width"),
        ("generations", {"size": "8x8"}, 400, "size"),
        ("generations", {"size": "large"}, 400, "size"),
        ("generations", {"num_inference_steps": 6000}, 400, "num_inference_steps"),
        ("generations", {"max_sequence_length": 600}, 400, None),
        ("generations", {"guidance_scale": float("nan")}, 400, "guidance_scale"),
        ("generations", {"strength": 0.5}, 400, "strength"),
        ("generations", {"size": "48x72"}, 400, "size"),
        ("generations", {"negative_prompt": "dull"}, 400, "negative_prompt"),
        ("generations", {"true_cfg_scale": 2}, 400, "true_cfg_scale"),
        ("generations", {"background": "transparent"}, 400, "background"),
        ("generations", {"flow_shift": 0}, 400, "flow_shift"),
        ("generations", {"lora": "[" * 100_000}, 400, "lora"),
        ("generations", {"scheduler": "DDIMScheduler"}, 400, "scheduler"),
        ("generations", {"scheduler": "os"}, 400, "scheduler"),
        ("generations", {"steps": 4}, 400, "steps"),
        ("generations", {"output_format": "svg"}, 400, "output_format"),
        ("generations", {"lora": "/etc/passwd"}, 400, "lora"),
        ("generations", {"lora": {"name": "a", "path": "b"}}, 400, "lora"),
        ("edits", {}, 400, "image"),
        ("edits", {"images": [{"image_url": "http://127.0.0.1:1/a.png"}]}, 400, "image"),
        ("edits", {"images": [{"file_id": "a"}]}, 400, "image"),
        ("edits", {"image": "data:image/png;base64,AAAA"}, 400, "image"),
    ],
)
def test_a_bad_request_is_refused_in_openais_form(server, route, fields, status, param):
    code, _, body = server.send(f"/v1/images/{route}", {"prompt": "a cat", **fields})
    assert (code, body["error"]["param"], body["error"]["type"]) == (status, param, "invalid_request_error"), body


def test_bodies_pixels_keys_and_routes_that_are_refused(server):
    assert server.send("/v1/images/generations", b"[")[0] == server.send("/v1/videos", {"prompt": "a"})[0] == 400
    assert server.send("/v1/images/edits", b"x", **{"Content-Type": "multipart/form-data"})[0] == 400
    assert server.send("/v1/models", Authorization="Bearer ñ")[0] == 401
    assert server.send("/v1/videos?limit=0")[2]["error"]["param"] == "limit"
    with pytest.raises(openai.APIStatusError, match="413"):
        server.client.images.edit(image=as_file(PIL.Image.new("1", (8000, 8000))), prompt="a")
    with begin(server, {"prompt": "a"}, length=10**9) as connection:
        assert b" 413 " in connection.recv(100)


def begin(server, body, length=None):
    """A request whose connection the test can close."""
    content, connection = json.dumps(body), socket.create_connection(("127.0.0.1", server.port))
    headers = f"Host: here\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {length or len(content)}"
    connection.sendall(f"POST /v1/images/generations HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
    return connection


def test_a_full_queue_says_when_to_come_back_and_leaving_stops_the_work(server):
    ranks = server.ranks()
    connections = [begin(server, {"prompt": "a", "stream": place % 2 == 1, **FOREVER}) for place in range(5)]
    server.wait_for_requests(5)
    status, headers, _ = server.send("/v1/images/generations", {"prompt": "a"})
    assert (status, headers["Retry-After"], server.send("/health")[0]) == (429, "5", 200)
    for connection in connections:
        connection.close()
    server.wait_for_requests(0)
    # Five such calls would take far longer than the client waits.
    assert is_same(server.draw(seed=0), stock()) and server.ranks() == ranks
    assert server.metric('dit_wrapper_requests_total{route="/v1/images/generations",status="429"}') == 1


@pytest.mark.parametrize("prompt", ["too large", pytest.param("too large for 1", marks=pytest.mark.exhaustive)])
def test_running_out_of_memory_fails_that_request_alone(server, prompt):
    status, headers, body = server.send("/v1/images/generations", {"prompt": prompt})
    assert (status, body["error"]["code"], headers["x-should-retry"]) == (500, "out_of_memory", "false")
    assert is_same(server.draw(seed=0), stock())


def test_a_killed_rank_fails_the_running_request_and_the_queued_one_goes_on(server):
    ranks, restarts = server.ranks(), server.metric("dit_wrapper_rank_restarts")
    said = len(server.output())
    with ThreadPoolExecutor(2) as threads:
        busy = ranks[0].cpu_times().user
        running = threads.submit(server.draw, **FOREVER)
        until(lambda: ranks[0].cpu_times().user > busy + 0.5)
        queued = threads.submit(server.draw, seed=0, lora="a")
        server.wait_for_requests(2)
        ranks[1].kill()
        with pytest.raises(openai.InternalServerError, match="was ended by SIGKILL"):
            running.result()
        assert server.send("/health")[::2] == (503, {"status": "restarting"})
        assert is_same(queued.result(), server.draw(seed=0, lora="a"))
    assert server.metric("dit_wrapper_rank_restarts") == restarts + 1 and server.send("/health")[0] == 200
    assert "Traceback" not in server.output()[said:]


@pytest.mark.exhaustive
def test_a_control_image(tmp_path):
    pipe, control = CASES["flux-controlnet"].build(), picture(80, 48)
    pipe.save_pretrained(tmp_path / "model")
    address = "data:image/png;base64," + base64.b64encode(as_file(control)[1]).decode()
    with Server("--model", tmp_path / "model", *SIZE, "--output_directory", tmp_path) as own:
        assert is_same(own.draw(seed=0, control_image=address), stock(pipe=pipe, control_image=control))
        assert "warm-up" not in own.output()
