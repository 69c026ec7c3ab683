"""A pool's tasks for its ranks. To the engine's they add any argument, the pipeline's own output, and `apply`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..compat import tree_map_only
from ..distributed.mesh import current_mesh
from ..engine import checks
from ..engine.calls import PipelineCall, call_for
from ..engine.long_videos import make_windows
from ..engine.pipeline_spec import PipelineSpec
from ..engine.pixels import output_type_for
from ..engine.recording import is_json
from ..engine.request import Request, Settings
from ..engine.runner import Job, Listeners, Outcome, Runner
from ..engine.variants import defaults_of
from ..errors import ArgumentTypeError, UsageError, WrapperError
from ..pool.worker import Worker
from ..results.long_videos import frames_of_the_clip
from ..results.previews import Preview
from ..results.records import given
from ..wrapping.call import stock_class_of
from ..wrapping.repeating import only_once
from .arguments import OWN, Asked, GeneratorPlace, in_pythons_words, settings_from
from .outputs import Output, output_of_preview, output_of_videos

_NOT_DECISIVE = {"return_dict", "callback_on_step_end_tensor_inputs"}


class Glimpse(NamedTuple):
    preview: Preview
    output_type: str  # of the call

    def output(self) -> Output:
        """For the caller's process, so that no rank waits for it."""
        return output_of_preview(*self)


class Answer(NamedTuple):
    output: Any
    states: list[Tensor]  # in which the call's generators end


@dataclass(frozen=True)
class Calling:
    """One call of the pipeline, for one of the user's calls or for a batch of several that are alike."""

    asked: Sequence[Asked]
    previews: int = 0

    def __call__(self, worker: Worker) -> list[Answer]:
        runner: Runner = worker.subject
        device = worker.world.device
        generators = [
            [torch.Generator(kind if kind == "cpu" else device).set_state(state) for kind, state in item.states]
            for item in self.asked
        ]
        named = [_named(runner, item, own) for item, own in zip(self.asked, generators, strict=True)]
        with in_pythons_words():
            job = self._job(runner, named)
            kind = job.own.get("output_type") or job.call.pipeline_defaults.get("output_type") or "pil"
            listeners = Listeners(
                after_step=worker.after_step, on_preview=lambda item: worker.tell(Glimpse(item, kind))
            )
            if job.call.windows is not None:
                outputs = [_joined_windows(runner, job, listeners, kind)]
            else:
                outcome = runner.run(job, listeners)
                outputs = _one_for_each(outcome.output, len(named))
                for output, item, arguments in zip(outputs, self.asked, named, strict=True):
                    _add_records(output, outcome, job.call, item, arguments)
        states = [[generator.get_state() for generator in own] for own in generators]
        return list(map(Answer, outputs, states))

    def _job(self, runner: Runner, named: list[dict[str, Any]]) -> Job:
        first, spec = self.asked[0], runner.spec()
        call = call_for(spec, settings := settings_from(first, named[0]))
        for arguments in named:
            _check(runner, spec, call, settings, arguments)
        own = {name: named[0][name] for name in OWN & named[0].keys()}
        if len(named) > 1:
            own |= {name: [each[name] for each in named] for name in own.keys() - {"output_type"}}
            # Each draws the noise that torch's own generator would give it alone.
            own.setdefault(
                "generator", [torch.Generator(runner.world.device).manual_seed(item.seed) for item in self.asked]
            )
        if call.negative_prompt is not None and own.get("negative_prompt") is None:
            count = len(own["prompt"]) if isinstance(own.get("prompt"), list) else 0
            own["negative_prompt"] = [call.negative_prompt] * count if count else call.negative_prompt
        return Job(
            call,
            own,
            first.seed,
            (),
            self.previews,
            scheduler=first.scheduler,
            keeps_users_loras=first.keeps_users_loras,
        )


def batch_size(asked: Asked, count: int, worker: Worker) -> int:
    """For `count` calls like this one."""
    runner: Runner = worker.subject
    if (hardware := runner.hardware()) is None or runner.texts is None:  # The user's code may take one at a time.
        return 1
    spec, arguments = runner.spec(), _named(runner, asked, [None] * len(asked.states))
    try:
        call = call_for(spec, settings_from(asked, arguments))
    except WrapperError:  # Each call will raise it.
        return 1
    if spec.is_modular or not call.settings.may_share_a_call or spec.makes_sound:
        return 1
    layouts = spec.layouts(call.whole(arguments.get("negative_prompt")), count)
    return layouts.best(hardware, current_mesh().degrees, may_batch=True).batch


def apply(function: Callable[[Any], object], seed: int, worker: Worker) -> object:
    torch.manual_seed(seed)  # So that it draws the same on each rank, and again after a restart.
    with only_once():
        result = function(pipe := worker.subject.hand_over())
    # Many functions return the pipeline or the model that they have changed, which would bring all of its weights.
    return None if result is pipe or isinstance(result, torch.nn.Module) else result


def _named(runner: Runner, asked: Asked, generators: Sequence[Any]) -> dict[str, Any]:
    """Its arguments by their names, with tensors and generators on this rank's device."""
    values = tree_map_only(Tensor, lambda tensor: tensor.to(runner.world.device), (asked.args, asked.kwargs))
    args, kwargs = tree_map_only(GeneratorPlace, lambda place: generators[place.index], values)
    names = list(defaults_of(stock_class_of(runner.pipe).__call__))
    if len(args) > len(names) or {*kwargs, *asked.settings["inputs"]} & {*names[: len(args)]}:
        raise ArgumentTypeError(
            f"An argument is given twice, or there are too many. Give all but `{names[0]}` by name."
        )
    return dict(zip(names, args, strict=False)) | kwargs


def _check(
    runner: Runner, spec: PipelineSpec, call: PipelineCall, settings: Settings, arguments: Mapping[str, Any]
) -> None:
    checks.check_call(spec, call)
    checks.check_nothing_is_lacking(spec, call)
    if idle := next(checks.idle_settings(spec, settings), None):
        raise UsageError(f"--{idle[0]} has no effect {idle[1]}. Leave it out.", setting=idle[0])
    if any(name.endswith("prompt_embeds") for name in call.arguments):
        return
    prompts, negatives = (
        [text for text in (own if isinstance(own, list) else [own]) if isinstance(text, str)]
        for own in map(arguments.get, ("prompt", "negative_prompt"))
    )
    checks.check_guidance(spec, call, "".join(negatives) if negatives else None)
    if runner.texts is not None:
        texts = [*((text, None) for text in prompts), *(("", text) for text in negatives)]
        runner.prompt_lengths.check(
            call, [Request(text, negative, 0, settings) for text, negative in texts or [("", None)]]
        )


def _joined_windows(runner: Runner, job: Job, listeners: Listeners, output_type: str) -> Any:
    """Only the rank that is heard keeps the frames."""
    if output_type == "latent" or any(isinstance(value, list) for value in job.own.values()):
        raise UsageError("Windows take one prompt and one generator, and give pixels.", setting="windows")
    job = replace(job, own={**job.own, "output_type": output_type_for(job.call.pipeline_class)})
    results = [window.result for window in make_windows(runner, job, listeners) if runner.world.should_save]
    if not results:
        return None
    frames = list(frames_of_the_clip(clip, results[0])) if (clip := job.call.settings.continued_clip) else []
    output = output_of_videos([np.array(frames + [frame for item in results for frame in item.pixels])], output_type)
    return output if job.call.arguments.get("return_dict", True) else output.to_tuple()


def _one_for_each(output: Any, count: int) -> list[Any]:
    if count == 1:
        return [output]
    return [
        type(output)(**{name: items[index : index + 1] for name, items in output.items()}) for index in range(count)
    ]


def _add_records(output: Any, outcome: Outcome, call: PipelineCall, asked: Asked, arguments: Mapping[str, Any]) -> None:
    """What no flag can say is listed as unrecorded."""
    pictures = getattr(output, "images", None)
    if not (isinstance(pictures, list) and pictures and all(isinstance(item, Image) for item in pictures)):
        return
    prompt, negative = (
        text if isinstance(text := arguments.get(name), str) else None for name in ("prompt", "negative_prompt")
    )
    others = {
        **(call.settings.pipeline_arguments or {}),
        **{name: arguments.get(name) for name in ("prompt", "negative_prompt")},
    }
    unrecorded = [*asked.unrecorded]
    unrecorded += sorted(
        name
        for name, value in others.items()
        if not is_json(value) or (name.endswith("prompt") and isinstance(value, list))
    )
    if asked.own_seed is None or len(pictures) > 1:
        unrecorded.append("the noise")
    if asked.scheduler is not None:
        unrecorded.append("scheduler")
    decisive = {
        name: value
        for name, value in outcome.recipe.flags.get("pipeline_arguments", {}).items()
        if name not in _NOT_DECISIVE
    }
    recipe = replace(outcome.recipe, flags=given(outcome.recipe.flags | {"pipeline_arguments": decisive or None}))
    record = (
        recipe.record(prompt, negative, asked.own_seed) | outcome.context | given({"unrecorded": tuple(unrecorded)})
    )
    for picture in pictures:
        picture.info["Comment"] = json.dumps(record)
