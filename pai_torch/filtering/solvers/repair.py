"""The repair of variances that rounding has spoiled."""

from pai_torch.filtering.backward import compute_backward_kernel, scan_backward
from pai_torch.filtering.factors import compute_lower_root
from pai_torch.filtering.system import Moments, Solution, System, predict_means

# Where a smoothed variance is a smaller fraction of the filtered one, their difference has lost too many digits.
_MIN_VARIANCE_FRACTION = 1e-6


def repair_variances(system: System, solution: Solution) -> Solution:
    """Return a solution with no negative variance."""
    if solution.filtered is None:
        return solution
    variances = solution.filtered.covariances.diagonal(0, -2, -1).clamp_(min=0)
    if solution.smoothed is not None:
        is_spoiled = (solution.smoothed.covariances.diagonal(0, -2, -1) < _MIN_VARIANCE_FRACTION * variances).any()
        if is_spoiled and variances.isfinite().all():
            return solution._replace(smoothed=_smooth_by_roots(system, solution.filtered))
    return solution


def _smooth_by_roots(system: System, filtered: Moments) -> Moments:
    """The slower Rauch–Tung–Striebel form, which stays accurate where later observations remove most of a variance."""
    root = compute_lower_root(filtered.covariances)
    noise_root = compute_lower_root(system.transition_covariance)
    gains, covariances = compute_backward_kernel(root, system.transition_matrix @ root, noise_root)
    gains[:, -1], covariances[:, -1] = 0.0, filtered.covariances[:, -1]
    means, covariances = scan_backward(
        gains, filtered.means - gains @ predict_means(system, filtered.means), covariances
    )
    covariances.diagonal(0, -2, -1).clamp_(min=0)
    return Moments(means, (covariances + covariances.mT) / 2)
