"""Every kind of finding and incident, declared once for the agent, the auditor and the command."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    # What a finding has unless its detector says otherwise.
    severity: Literal["error", "warning", "info"]
    # What `show` writes under the line that an incident names.
    site_remark: str = ""
    # The auditor weighs the ranks against each other, by a rule of this kind's own. Otherwise a
    # rank knows the answer alone, and the findings about one place in the code are one incident.
    compares_ranks: bool = False
    # A drift or a stall that follows such an error is its effect, and no incident of its own.
    splits_ranks: bool = False
    # What `--ignore` can silence: nothing, the whole kind, or also single parameters and modules.
    ignore: Literal["never", "whole", "by name"] = "by name"
    # What `gradaudit check` needs before it can say that there is none.
    needs_peers: bool = False
    needs_steps: int = 0
    needs_deep_audit: bool = False


DECLARED = {
    kind.name: kind
    for kind in (
        Kind("nonfinite", "error", compares_ranks=True, splits_ranks=True, ignore="never"),
        Kind("scaler_overflow", "info", compares_ranks=True, ignore="whole"),
        Kind("version_conflict", "error", "written here", splits_ranks=True, ignore="never"),
        Kind("silent_mutation", "warning", "written here", needs_deep_audit=True),
        Kind(
            "missing_gradient",
            "warning",
            "the gradient is cut here",
            splits_ranks=True,
            needs_deep_audit=True,
        ),
        Kind("unregistered_parameter", "warning", "built here"),
        Kind("replica_drift", "error", compares_ranks=True, splits_ranks=True, needs_peers=True),
        Kind(
            "gradient_spike",
            "warning",
            "the spike comes from here",
            compares_ranks=True,
            ignore="whole",
            needs_steps=10,
        ),
        Kind(
            "rank_stall",
            "error",
            "the rank is here",
            compares_ranks=True,
            ignore="never",
            needs_peers=True,
        ),
        Kind("stuck_parameter", "warning", "the optimizer", needs_steps=10),
        Kind("stale_gradient", "warning", "applied again here"),
        Kind("duplicate_data", "warning", "the same order again", ignore="whole", needs_peers=True),
        Kind(
            "collective_mismatch",
            "error",
            "called here",
            compares_ranks=True,
            ignore="whole",
            needs_peers=True,
        ),
        Kind("wrong_gradient", "warning", "the gradient goes wrong here"),
        Kind("untied_parameter", "warning", "untied here"),
        Kind("not_learning", "warning", needs_steps=100),
        Kind("loss_mistake", "warning", needs_deep_audit=True),
    )
}

KINDS = tuple(DECLARED)
