"""Times the checks that keep two ranks alike through one FLUX call of 28 steps at 1024 x 1024.

The model has FLUX's modules, weights and inputs, which is all that the checks' cost depends on. Its blocks are narrow,
and pass their inputs on, so that the call ends soon.
"""

import functools
import statistics
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import diffusers
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock

import wrapper
from benchmarks import host, saved, work
from harness.ranks import Ranks
from harness.tensors import noise
from wrapper.runtime.events import Listener
from wrapper.wrapping import call
from wrapper.wrapping.proxies import CallbackProxy

STEPS = 28
_LISTENERS = (call.CallbackCheck, call.ForeignSites, call.ForeignResultsCheck, call.LoopCheck, call.ModelsCheck)
_EVENTS = [name for name in vars(Listener) if not name.startswith(("_", "around"))]
_CHECKS = {
    call: ("compare_pipeline_call", "share_random_state"),
    **{kind: ["__init__", *(name for name in _EVENTS if name in vars(kind))] for kind in _LISTENERS},
    CallbackProxy: ("__call__",),
}


class _Stopwatch:
    """Adds up this thread's time within some functions, without the time for which it waits for the other rank."""

    def __init__(self):
        self.seconds, self.is_running = 0.0, False

    @contextmanager
    def on(self, functions):
        with ExitStack() as patches:
            for holder, names in functions.items():
                for name in names:
                    patches.enter_context(patch.object(holder, name, self._timed(getattr(holder, name))))
            yield

    def _timed(self, function):
        @functools.wraps(function)
        def timed(*args, **kwargs):
            if self.is_running:
                return function(*args, **kwargs)
            self.is_running, start = True, time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self.is_running, self.seconds = False, self.seconds + time.thread_time() - start

        return timed


def _idle(block_class):
    @wrapper.tokenwise
    def forward(self, hidden_states, encoder_hidden_states, **_):
        return encoder_hidden_states, hidden_states

    return patch.object(block_class, "forward", forward)


def milliseconds(rounds=7):
    config = host.CONFIGS["flux"] | {"joint_attention_dim": 4096, "pooled_projection_dim": 768}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, None, None, None, None, None, work.build_model("flux", config))
    wrapper.parallelize(pipe).set_progress_bar_config(disable=True)
    text = {"prompt_embeds": noise(1, 512, 4096).bfloat16(), "pooled_prompt_embeds": noise(1, 768).bfloat16()}
    pipe.transformer.bfloat16()

    def one_call(callback):
        stopwatch = _Stopwatch()
        with stopwatch.on(_CHECKS):
            pipe(**text, num_inference_steps=STEPS, output_type="latent", callback_on_step_end=callback)
        return 1000 * stopwatch.seconds

    callbacks = {"no callback": None, "a callback in each step": lambda pipe, step, timestep, tensors: tensors}
    with _idle(FluxTransformerBlock), _idle(FluxSingleTransformerBlock):
        first = {"the first call": one_call(None)}
        return first | {
            name: statistics.median(one_call(item) for _ in range(rounds)) for name, item in callbacks.items()
        }


def main():
    ranks = Ranks()
    results = ranks.run("U2", milliseconds)[0]
    ranks.close()
    print(results)
    saved.update("checks", results)


if __name__ == "__main__":
    main()
