"""One file or folder for each kind of fault. None imports another."""

from gradaudit.detectors.base.detector import Detector
from gradaudit.detectors.checkpoints import Checkpoints
from gradaudit.detectors.duplicate_data import DuplicateData
from gradaudit.detectors.first_steps import FirstSteps
from gradaudit.detectors.gradient_spike import GradientSpike
from gradaudit.detectors.layer_history import LayerHistories
from gradaudit.detectors.loss_mistake import LossMistake
from gradaudit.detectors.loss_mistake.eval_mode import EvalMode
from gradaudit.detectors.missing_gradient import MissingGradient
from gradaudit.detectors.nonfinite import NonFinite
from gradaudit.detectors.not_learning import NotLearning
from gradaudit.detectors.not_learning.never_stepped import NeverStepped
from gradaudit.detectors.silent_mutation import SilentMutation
from gradaudit.detectors.skipped_backward import SkippedBackward
from gradaudit.detectors.stale_gradient import StaleGradient
from gradaudit.detectors.step_limit import StepLimit
from gradaudit.detectors.stuck_parameter import StuckParameter
from gradaudit.detectors.unregistered_parameter import UnregisteredParameter
from gradaudit.detectors.untied_parameter import UntiedParameter
from gradaudit.detectors.version_conflict import VersionConflict
from gradaudit.detectors.wrong_gradient import CHECKS

DETECTORS: list[type[Detector]] = [
    # In this order: an onset has its own checkpoint.
    LayerHistories,
    Checkpoints,
    SilentMutation,
    MissingGradient,
    UnregisteredParameter,
    NonFinite,
    VersionConflict,
    GradientSpike,
    SkippedBackward,
    StuckParameter,
    StaleGradient,
    DuplicateData,
    NeverStepped,
    NotLearning,
    LossMistake,
    EvalMode,
    UntiedParameter,
    *CHECKS,
    # After all that save capsules: a fault in the first step has none to be compared with.
    FirstSteps,
    # Last, since it ends the job.
    StepLimit,
]
