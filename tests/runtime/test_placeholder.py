import pytest
import torch

import wrapper
from harness.tensors import noise
from wrapper.runtime.guidance.placeholder import Placeholders


def _loop(prediction, latents):
    view, scaled = prediction[:, 1:], (latents + 2 * prediction.double()).float()
    scaled[:, :1] = 0
    latents += 1  # Too late to count.
    return view, scaled, *torch.cat([scaled, prediction]).mul_(3).chunk(2), prediction.shape


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_what_was_computed_from_a_placeholder_catches_up(mode):
    with mode():
        placeholders, values = Placeholders(), noise(2, 3)
        pending = placeholders.new(values, values.shape)
        *results, shape = _loop(pending, noise(2, 3, seed=1))
        placeholders.release()
        pending.copy_(values)
        placeholders.catch_up()
        assert shape == values.shape and {type(result) for result in results} == {torch.Tensor}
        assert all(map(torch.equal, results, _loop(values, noise(2, 3, seed=1))[:-1]))


@pytest.mark.parametrize("use", [lambda item: bool(item.sum() > 0), lambda item: item.tolist(), torch.zeros(2).add_])
def test_a_loop_that_needs_the_values_is_refused(use):
    with pytest.raises(wrapper.PlanError, match="before it makes the second"):
        use(Placeholders().new(torch.zeros(1), (2,)))
