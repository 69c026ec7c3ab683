"""The rule for a user's file: each of its tensors is applied, and the model gets each weight that it needs."""

import re
from collections.abc import Mapping

from torch import Tensor, nn

from ..errors import CheckpointError
from ..traits import INERT_TENSORS
from .naming import Tensors, renamed
from .origins import Origins, changes_nothing, in_a_list


def check_file(model: nn.Module, tensors: Tensors, architecture: str, subject: str) -> dict[str, Tensor]:
    """Returns the tensors on the meta device, by the model's names. It reads only those that the model cannot use."""
    forms = {name: tensor.to("meta") for name, tensor in tensors.items()}
    kind = type(model).__name__
    try:
        with Origins(forms) as origins:
            found = renamed(model, forms, architecture)
    except CheckpointError as error:
        raise CheckpointError(f"{subject} cannot be read. {error}. Take its safetensors file.") from None
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else f"its tensors are {in_a_list(tensors)}"
        raise CheckpointError(f"{subject} is not a whole {kind}: {cause}. Check which model it is for.") from None
    weights = check_shapes(model, found, subject)
    unused = tensors.keys() - origins.of(weights)
    if unused := [name for name in unused if not (re.search(INERT_TENSORS, name) or changes_nothing(tensors[name]))]:
        raise CheckpointError(
            f"{subject} has tensors for which this {kind} has no place, and the result would be wrong without them: "
            f"{in_a_list(unused)}. Check which model it is for, or take a file with only this part."
        )
    return weights


def check_shapes(model: nn.Module, found: Mapping[str, Tensor], subject: str) -> dict[str, Tensor]:
    """Returns those that the model has a place for. Of tied weights, one is enough."""
    forms, kind = model.state_dict(keep_vars=True), type(model).__name__
    weights = {name: found[name] for name in forms if name in found}
    filled = {id(forms[name]) for name in weights}
    if missing := [name for name, form in forms.items() if id(form) not in filled]:
        raise CheckpointError(
            f"{subject} lacks weights that this {kind} needs: {in_a_list(missing)}. Check which model it is for, or "
            "download it again."
        )
    for name, weight in weights.items():
        if weight.shape != forms[name].shape:
            raise CheckpointError(
                f"{subject} has {name} in the shape {list(weight.shape)}, and this {kind} needs "
                f"{list(forms[name].shape)}. Check which model it is for."
            )
        if forms[name].is_floating_point() and not weight.is_floating_point():
            raise CheckpointError(f"{subject} has {name} as {weight.dtype}, which cannot be read. Take another file.")
    return weights
