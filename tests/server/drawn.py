"""Seeded bodies, right and wrong, for every route."""

import base64
import json
import random
from urllib.parse import quote, urlencode

from tests.server.running import as_file
from tests.tiny.parts import picture
from wrapper.server.fields import EditFields, VideoFields

_PICTURE = "data:image/png;base64," + base64.b64encode(as_file(picture(33, 47))[1]).decode()
_VALUES = [
    *(0, 1, 2, -1, 0.5, 32, 1e-300, 10**400, 1e308, float("nan"), True, None),
    *("", " ", "a", "0", "32x32", "\0", "\ud83d", "[", "[" * 100_000, '{"name": 1}', "fbcache", "taylorseer", "none"),
    *("FlowMatchLCMScheduler", "DDPMScheduler", "Scheduler", _PICTURE, _PICTURE[:200]),
    *([], [[]], ["a", "a"], [_PICTURE] * 2, {}, {"name": "a", "scale": 1e308}, {"threshold": -1}, {"order": 10**400}),
]
_NAMES = sorted({*EditFields.model_fields, *VideoFields.model_fields} - {"stream"} | {"lora[][name]", "image[0]", "[]"})


def assert_no_500(server, routes, count=300):
    draw, statuses = random.Random(0), set()
    for _ in range(count):
        route = draw.choice(routes)
        body = {"prompt": "a", "num_inference_steps": 2} | ({"image": _PICTURE} if "edits" in route else {})
        body |= {draw.choice(_NAMES): draw.choice(_VALUES) for _ in range(draw.choice([1, 1, 2]))}
        if draw.random() < 0.3:
            texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in body.items()}
            form = {"Content-Type": "application/x-www-form-urlencoded"}
            status, _, reply = server.send(route, urlencode(texts, errors="surrogatepass").encode(), **form)
        else:
            status, _, reply = server.send(route, body)
        assert status < 500, (route, repr(body)[:500], reply)
        statuses.add(status)
    for value in (quote(str(value)[:100], errors="surrogatepass") for value in _VALUES):
        paths = ["/v1/videos/{}", "/v1/videos/{}/content", "/v1/models/{}", "/v1/videos?after={0}&limit={0}"]
        assert all(server.send(path.format(value))[0] < 500 for path in paths), value
        assert server.send(f"/v1/videos/{value}", method="DELETE")[0] < 500
    assert statuses >= {200, 400}, statuses
