"""Which samples of the batch an origin lies at. The batch need not be the first dimension."""

from torch import Tensor, nn

from gradaudit.diagnose.origins.origin import Origin
from gradaudit.diagnose.origins.step import Step
from gradaudit.record.entries import MODEL, ExternalTensor

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def samples_of(origin: Origin, step: Step) -> list[int]:
    """Empty unless the step shows which dimension counts its samples."""
    calls = [entry for entry in step.entries if entry.kind == MODEL or entry.models]
    slots = (slot for entry in calls for slot in entry.inputs if isinstance(slot, ExternalTensor))
    first = next((slot for slot in slots if _is_data(slot)), None)
    if first is None or origin.output is None or not origin.positions or origin.phase == "weights":
        return []
    others = [each.value for each in step.external_tensors if _is_data(each) and each is not first]
    modules = [module for model in step.models for module in model.network.modules()]
    axis = _batch_axis(first, others, modules)
    if axis is None:
        return []
    shape, size = tuple(origin.output.shape), first.value.shape[axis]
    candidates = [index for index, each in enumerate(shape) if each == size]
    if len(candidates) > 1 and candidates[0] == axis == 0 and not _layouts(modules) - {True}:
        candidates = [0]
    # A time or feature dimension of the same size would pass for the batch anywhere else.
    unique = first.value.shape.count(size) == 1
    moved_on_purpose = unique and (bool(_layouts(modules)) or axis != 0)
    if len(candidates) == 1 and (candidates[0] == axis or moved_on_purpose):
        return origin.positions[candidates[0]]
    return []


def _is_data(slot: ExternalTensor) -> bool:
    return not slot.is_weight and not slot.value.is_nested and slot.value.ndim > 0


def _layouts(modules: list[nn.Module]) -> set[bool]:
    """What the model's sequence layers say to `batch_first`."""
    sequential = (nn.RNNBase, nn.MultiheadAttention)
    return {bool(each.batch_first) for each in modules if isinstance(each, sequential)}


def _batch_axis(
    first: ExternalTensor, others: list[Tensor], modules: list[nn.Module]
) -> int | None:
    shape, layouts = first.value.shape, _layouts(modules)
    if len(shape) == 1:
        return 0
    # Labels and lengths have one number for each sample.
    counts = {len(each) for each in others if each.ndim == 1 and not each.is_floating_point()}
    leading = [axis for axis in (0, 1) if shape[axis] in counts]
    if len(leading) == 1:
        return leading[0]
    if False in layouts:  # The model may turn its input round before such a layer, or not.
        return None
    images = len(shape) > 2 and any(isinstance(each, _CONVOLUTIONS) for each in modules)
    features = len(shape) == 2 and first.value.is_floating_point()
    return 0 if layouts or images or features or "input_ids" in first.name else None
