"""An approximation for slow links: attention's transfers in fp8."""

from dataclasses import dataclass

from ..distributed.mesh import current_mesh
from ..errors import UnsupportedError, UsageError
from ..runtime.features import Feature, Stage
from ..runtime.forward import Forward
from .call import plans_of
from .pipeline import Pipeline, add_feature, remove_feature


@dataclass(frozen=True)
class _Fp8Transfers(Feature):
    stage = Stage.TRANSFERS
    keys: bool

    def __str__(self) -> str:
        return f"fp8 transfers{' with keys' * self.keys}, an approximation"

    def before_forward(self, forward: Forward) -> None:
        if forward.may_approximate:
            forward.layout.fp8 = "qkvo" if self.keys else "qvo"


def enable_fp8_transfers(pipe: Pipeline, *, keys: bool = False) -> Pipeline:
    """An approximation for slow links: in this pipeline's calls, send queries, values and outputs as fp8.

    Args:
        pipe: A wrapped pipeline with a transformer. Others that share the model, and direct calls of it, stay exact.
        keys: Whether to send the keys as fp8 too, which is less accurate.

    Returns:
        `pipe`.

    Raises:
        UsageError: The pipeline is not wrapped.
        UnsupportedError: It has a UNet.

    Example:
        >>> wrapper.enable_fp8_transfers(wrapper.parallelize(pipe))
    """
    plans = [plan for plan in plans_of(pipe).values() if plan is not None]
    if not plans and current_mesh().size > 1:
        raise UsageError("This pipeline is not wrapped, so it sends nothing. Call wrapper.parallelize(pipe) first.")
    if any(plan.layers for plan in plans):
        raise UnsupportedError(
            "fp8 transfers are for transformers. For a UNet, use parallelize_unet's asynchronous mode."
        )
    return add_feature(pipe, _Fp8Transfers(keys)) if plans else pipe


def disable_fp8_transfers(pipe: Pipeline) -> Pipeline:
    """Return to exact transfers.

    Args:
        pipe: Any pipeline.

    Returns:
        `pipe`.

    Example:
        >>> wrapper.disable_fp8_transfers(pipe)
    """
    return remove_feature(pipe, _Fp8Transfers)
