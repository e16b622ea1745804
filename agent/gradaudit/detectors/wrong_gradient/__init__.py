"""A gradient that is finite, and is not the gradient of the loss. Each check is a detector."""

from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.wrong_gradient.clipping import Clipping
from gradaudit.detectors.wrong_gradient.clipping_by_hand import ClippingByHand
from gradaudit.detectors.wrong_gradient.compiled import CompiledCode
from gradaudit.detectors.wrong_gradient.functions import CustomFunctions
from gradaudit.detectors.wrong_gradient.gathers import Gathers
from gradaudit.detectors.wrong_gradient.lost_batches import LostBatches
from gradaudit.detectors.wrong_gradient.old_weights import OldWeights
from gradaudit.detectors.wrong_gradient.recomputation import Recomputation
from gradaudit.detectors.wrong_gradient.token_means import TokenMeans
from gradaudit.detectors.wrong_gradient.underflow import Underflow
from gradaudit.detectors.wrong_gradient.unseen import Unseen

CHECKS: list[type[Detector]] = [
    CustomFunctions,
    CompiledCode,
    Recomputation,
    Gathers,
    TokenMeans,
    LostBatches,
    Clipping,
    ClippingByHand,
    Underflow,
    OldWeights,
    Unseen,
]
