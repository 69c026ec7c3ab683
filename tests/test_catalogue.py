import diffusers
import pytest
import torch

import wrapper
from tests import catalogue
from wrapper.sdxl.known_layers import refuse_unknown_layers


def test_every_pipeline_has_a_tested_model_or_is_refused_with_a_reason():
    tested, pipelines = catalogue.run_models(), catalogue.pipelines()
    for name, models in pipelines.items():
        for model in models:
            assert model in tested if catalogue.plan_for(model) else catalogue.reason_for(model), (name, model)
    planned = {model for models in pipelines.values() for model in models if catalogue.plan_for(model)}
    assert len(pipelines) > 300 and len([model for model in planned if "UNet" not in model]) >= 45


def test_every_loop_that_is_handed_placeholders_is_run():
    """Any other loop sees only whole, finished outputs, so the model's own test covers it."""
    run = catalogue.run_pipelines()
    for name, models in catalogue.pipelines().items():
        home = getattr(diffusers, name).__module__
        for plan in filter(None, map(catalogue.plan_for, models)):
            is_known = home in plan.pipelines or home.rpartition(".")[0] in plan.pipelines
            assert name in run or "Modular" in name or not (is_known and isinstance(plan.guidance, wrapper.TwoCalls)), (
                name
            )


@pytest.mark.parametrize("name", catalogue.OTHER_LAYERS)
def test_a_unet_with_other_layers_is_refused(name):
    with torch.device("meta"), pytest.raises(wrapper.UnsupportedError, match="not known to work on bands"):
        refuse_unknown_layers(getattr(diffusers, name)())


def test_the_docs_have_the_same_list():
    assert catalogue.PAGE.read_text().endswith(catalogue.tables()), "Run python -m tests.catalogue."
