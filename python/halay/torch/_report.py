"""What optimizer.step_report holds."""

from typing import NamedTuple


class StepReport(NamedTuple):
    """Describes the latest step, and is the same on all ranks."""

    skipped: bool  # by skip_batch(), skip_grad_norm or GradScaler
    grad_norm: float  # of the averaged gradients before clipping; NaN if it was not computed
    loss_scale: float  # GradScaler's scale in that step, or else 1
