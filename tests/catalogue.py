"""What we do about each pipeline of the installed diffusers. `python -m tests.catalogue` writes the docs' tables."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import diffusers

import wrapper.families  # noqa: F401 (registers the plans)
from tests.tiny import CASES, modular
from tests.tiny.forwards import FORWARDS
from wrapper.plans.registry import registered_plan
from wrapper.refused import REASONS
from wrapper.runtime.adapter import DENOISERS

PAGE = Path(__file__).parents[1] / "docs/models.md"
NO_DENOISER, PAG = "none", "any, with PAG"
UNET = "UNet2DConditionModel"  # Pipelines configure it with layers of many kinds, of which we know only some.
OTHER_LAYERS = ["DreamLiteUNetModel"]  # These inherit the UNet's plan, whose check refuses them.
# Their signatures do not name the class, or they cannot be imported without OpenCV.
_UNSTATED = {"Kandinsky3": "Kandinsky3UNet", "I2VGenXL": "I2VGenXLUNet", "ConsisID": "ConsisIDTransformer3DModel"}


def pipelines():
    """The class names of each pipeline's denoisers."""
    names = [name for name in dir(diffusers) if name.endswith("Pipeline") and name[:-8] not in ("Diffusion", "Modular")]
    return {name: _denoisers(name) or {NO_DENOISER} for name in names}


def _denoisers(name):
    if stated := {model for start, model in _UNSTATED.items() if name.startswith(start)}:
        return stated
    pipeline = getattr(diffusers, name)
    if issubclass(pipeline, diffusers.ModularPipeline):
        specs = getattr(diffusers, pipeline.default_blocks_name)().expected_components
        return {spec.type_hint.__name__ for spec in specs if spec.name in DENOISERS}
    parameters = inspect.signature(pipeline.__init__).parameters
    hints = " ".join(str(parameters[part].annotation) for part in DENOISERS if part in parameters)
    return set(re.findall(r"\b[A-Z]\w+", hints)) - {"None", "NoneType"}


def plan_for(model):
    if model in OTHER_LAYERS:
        return None
    return registered_plan(object.__new__(getattr(diffusers, model))) if hasattr(diffusers, model) else None


def reason_for(model):
    if model == PAG:
        return "perturbed-attention guidance has processors that cannot be divided"
    if model == NO_DENOISER:
        return "the pipeline has no transformer or UNet of its own to divide"
    return "its layers are not known to work on bands" if model in OTHER_LAYERS else REASONS.get(model)


def run_pipelines():
    """Those that the tests run against the stock pipeline."""
    classic = {base.__name__ for case in CASES.values() for base in case.pipeline_class.__mro__}
    return classic | {type(modular.build(name)).__name__ for name in modular.PIPELINES}


def run_models():
    """The classes whose divided forward the tests compare with the stock one."""
    denoisers = pipelines()
    by_pipeline = {model for name in run_pipelines() for model in denoisers.get(name, ())}
    return by_pipeline | {forward.model for forward in FORWARDS.values()}


def tables():
    by_model, run = defaultdict(list), run_pipelines()
    for name, models in pipelines().items():
        for model in models:
            by_model[PAG if "PAG" in name and plan_for(model) else model].append(name)

    def listed(names):
        return ", ".join(name.removesuffix("Pipeline") for name in names) or "-"

    lines = [
        "| Model | Pipelines that are tested | Tested through the model alone | CFG | Caches |",
        "| --- " * 5 + "|",
    ]
    for model, names in sorted(by_model.items()):
        if plan := plan_for(model):
            columns = [listed(name for name in names if (name in run) == is_run) for is_run in (True, False)]
            columns[1] = "see [the limits](#limits)" if model == UNET else columns[1]
            features = ["yes" if feature else "no" for feature in (plan.pipelines, plan.blocks)]
            lines.append(f"| `{model}` | {' | '.join(columns + features)} |")
    lines += ["", "### Refused", "", "| Model | Pipelines | Reason |", "| --- " * 3 + "|"]
    lines += [
        f"| `{model}` | {listed(names)} | {reason_for(model)} |"
        for model, names in sorted(by_model.items())
        if not plan_for(model)
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition("| Model |")[0] + tables())
