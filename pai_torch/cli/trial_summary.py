"""The summary that `pai-torch optimize` prints. It identifies a trial by its row in the table."""

from collections.abc import Mapping
from typing import Any

from pai_torch.bayesopt import BayesianOptimizer, NoFeasibleTrialError
from pai_torch.cli.summaries import describe_written_files
from pai_torch.cli.trial_table import TrialTable

_PROBABILITY = 0.9
_MAX_NUM_LISTED_ROWS = 20


def summarize_trials(optimizer: BayesianOptimizer, table: TrialTable) -> dict[str, Any]:
    statuses = [trial.status for trial in optimizer.trials]
    summary: dict[str, Any] = {
        "num_completed": statuses.count("completed"),
        "num_failed": statuses.count("failed"),
        "pending_rows": [row.number for row in table.rows if row.outcomes is None],
    }
    if optimizer.outcomes.num_objectives > 1:
        front = [
            {"row": table.rows[x.number].number, "params": x.params, "outcomes": x.outcomes}
            for x in optimizer.pareto_front
        ]
        hypervolume = None if optimizer.reference_point is None else optimizer.compute_hypervolume()
        return summary | {"pareto_front": front, "hypervolume": hypervolume}
    try:
        best = optimizer.recommend(_PROBABILITY)
    except NoFeasibleTrialError:
        return summary | {"best": None}
    location = {"row": table.rows[best.trial.number].number, "params": best.params, "outcomes": best.trial.outcomes}
    estimate = {name: getattr(best, name) for name in ("value", "lower", "upper", "is_noisy")}
    return summary | {"best": location | estimate}


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} = {f'{x:.7g}' if isinstance(x, float) else x}" for name, x in values.items())


def format_summary(summary: dict[str, Any]) -> str:
    pending_rows, best, front = summary["pending_rows"], summary.get("best"), summary.get("pareto_front", [])
    lines = [*summary["notes"], f"Completed trials: {summary['num_completed']}. Failed: {summary['num_failed']}."]
    if best:
        lines.append(f"Best: row {best['row']}: {format_values(best['params'])}: {format_values(best['outcomes'])}")
        lines.append(
            f"  Without noise, its objective is about {best['value']:.5g} "
            f"({_PROBABILITY:.0%} interval: {best['lower']:.5g} to {best['upper']:.5g})."
            if best["is_noisy"]
            else "  This takes the results as exact. If a repetition could differ, put noisy = true in the space file."
        )
    elif front:
        volume = "" if summary["hypervolume"] is None else f", with the hypervolume {summary['hypervolume']:.5g}"
        lines.append(f"Trials on the Pareto front: {len(front)}{volume}.")
        shown = front[:_MAX_NUM_LISTED_ROWS]
        lines += [f"  Row {x['row']}: {format_values(x['params'])}: {format_values(x['outcomes'])}" for x in shown]
    elif summary["num_completed"]:
        lines.append("No trial is feasible under the outcome constraints.")
    lines += [f"Suggested: {format_values(params)}" for params in summary["suggestions"]]
    if pending_rows:
        numbers = ", ".join(map(str, pending_rows))
        lines.append(f"Rows of {summary['table']} that await a result, or the word 'failed': {numbers}.")
    if summary["figure"]:
        lines.append(describe_written_files(summary["figure"]))
    return "\n".join(lines)
