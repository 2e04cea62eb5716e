"""Format a run's progress lines, its model selections and its HTML report."""

from collections.abc import Callable
from pathlib import Path

from fvedge.evaluation.metrics import format_percent
from fvedge.evaluation.reporting import Axis, Page, Series
from fvedge.training.fedpsfv.messages import (
    SIGNIFICANCE_LEVEL,
    ModelComparison,
    ModelSelection,
    Reply,
    Task,
    ValidationMetrics,
)
from fvedge.training.fedpsfv.server import ClientRoundResult, RunRecord
from fvedge.training.fedpsfv.settings import Settings

_EMPTY_RESULT = ClientRoundResult()


def format_latest_round(record: RunRecord) -> str:
    """Return one line with every client's result in the last completed round."""
    task = Task(settings=record.settings, round_index=len(record.round_results) - 1)
    results = (_format_result(name, task, result) for name, result in record.round_results[-1].items())
    return f"{_format_round_title(task)}: {'; '.join(results)}"


def format_client_round(client_name: str, task: Task, reply: Reply) -> str:
    """Return one line with a single client's loss and EER in the round of `task`."""
    result = ClientRoundResult(metrics=reply.metrics, loss=reply.loss)
    return f"{_format_round_title(task)}: {_format_result(client_name, task, result)}"


def format_selections(record: RunRecord) -> list[str]:
    """Return the `format_selection` line of each client of a finished run, sorted by client name."""
    return [format_selection(name, selection, record.settings) for name, selection in record.selections.items()]


def format_selection(client_name: str, selection: ModelSelection | None, settings: Settings) -> str:
    """Return one line that states which model a client selected, and why.

    Args:
        client_name: The prefix of the line.
        selection: The client's choice, or None if it made none.
        settings: The run's hyperparameters, which determine the name of the initial model.
    """
    if selection is None:
        return f"{client_name}: made no selection, because it did not complete the final round."
    baseline = "the bundled model" if settings.from_imagenet else "the initial model"
    if selection.trained:
        trained_outcome = _format_comparison(selection.trained, "the trained model", baseline)
    elif selection.is_trained_model_eligible:
        trained_outcome = "too few usable validation fingers remain that neither model was trained on"
    else:
        trained_outcome = "the trained model is not deployable"
    shared_model = "the trained model" if selection.is_trained_model_selected else baseline
    outcomes = [trained_outcome]
    if selection.personalized:
        outcomes.append(_format_comparison(selection.personalized, "the personalized model", shared_model))
    selected_model = "the personalized model" if selection.is_personalized_model_selected else shared_model
    return f"{client_name}: selected {selected_model}: {'; '.join(outcomes)}."


def write_report(record: RunRecord, path: Path) -> None:
    """Write the HTML report of a finished run to `path`."""
    page = Page("Training report")
    for line in format_selections(record):
        page.add_paragraph(line)
    page.add_table(["setting", "value"], record.settings.model_dump(by_alias=True).items())
    _add_round_charts(page, record)
    _add_round_table(page, record)
    _add_tsne_charts(page, record)
    page.write_html(path)


def _format_comparison(comparison: ModelComparison, candidate_name: str, baseline_name: str) -> str:
    is_lower = comparison.candidate_fnmr < comparison.baseline_fnmr
    relation = "lower" if comparison.is_significant else "not significantly lower" if is_lower else "not lower"
    return (
        f"{candidate_name}'s validation FNMR is {relation} ({format_percent(comparison.candidate_fnmr)} against "
        f"{format_percent(comparison.baseline_fnmr)} for {baseline_name}, {comparison.subject_count} subjects, "
        f"p = {comparison.p_value:.3f}, required below {SIGNIFICANCE_LEVEL})"
    )


def _add_round_charts(page: Page, record: RunRecord) -> None:
    page.add_heading("By round")
    losses = _collect_series(record, lambda result: result.loss)
    page.add_chart("Loss", losses, Axis("round"), Axis("mean over the round", log=True))
    # Each round validates the model that the previous round produced.
    map_eers = _collect_series(record, lambda result: result.metrics.eer if result.metrics else None, lag=1)
    embedding_eers = _collect_series(
        record, lambda result: result.metrics.embedding_eer if result.metrics else None, lag=1
    )
    for title, series in (("Validation EER", map_eers), ("Validation EER, embedding only", embedding_eers)):
        page.add_chart(title, series, Axis("completed rounds"), Axis("EER", percent=True))


def _add_round_table(page: Page, record: RunRecord) -> None:
    page.add_table(
        ["round", "client", "loss", "EER before the round", "bytes to client", "bytes from client", "exclusion reason"],
        (
            (
                round_index if round_index <= record.settings.round_count else "end",
                name,
                "" if result.loss is None else f"{result.loss:.3f}",
                _format_eer(result.metrics) if result.metrics else "",
                f"{result.task_size_bytes:,}",
                f"{result.reply_size_bytes:,}",
                result.exclusion_reason or "",
            )
            for round_index, results in enumerate(record.round_results)
            for name, result in results.items()
        ),
    )


def _add_tsne_charts(page: Page, record: RunRecord) -> None:
    page.add_heading("t-SNE of validation embeddings")
    page.add_paragraph("Each point is an image, colored by finger. Up to ten fingers per client; colors may repeat.")
    for name in _list_client_names(record):
        for stage, results in (("before", record.round_results[0]), ("after", record.round_results[-1])):
            if (metrics := results.get(name, _EMPTY_RESULT).metrics) and metrics.tsne_points:
                series = [
                    Series("", [x for x, _ in points], [y for _, y in points], scatter=True)
                    for points in metrics.tsne_points
                ]
                page.add_chart(f"{name}, {stage}", series, Axis(""), Axis(""))


def _format_round_title(task: Task) -> str:
    if task.is_training_round:
        return f"Round {task.round_index} of {task.settings.round_count}"
    return "Trained model" if task.is_final_round else "Initial model"


def _format_result(client_name: str, task: Task, result: ClientRoundResult) -> str:
    if result.exclusion_reason:
        return f"{client_name} excluded ({result.exclusion_reason})"
    values = [f"loss {result.loss:.3f}"] if result.loss is not None else []
    if result.metrics:
        values.append(f"EER {_format_eer(result.metrics)}{' before the round' if task.is_training_round else ''}")
    return f"{client_name} {', '.join(values)}".strip()


def _format_eer(metrics: ValidationMetrics) -> str:
    return format_percent(metrics.eer) if metrics.eer else f"under {format_percent(metrics.eer_upper_bound)} (0 errors)"


def _list_client_names(record: RunRecord) -> list[str]:
    return sorted({name for results in record.round_results for name in results})


def _collect_series(
    record: RunRecord, get_value: Callable[[ClientRoundResult], float | None], lag: int = 0
) -> list[Series]:
    """Return one series per client, with each value plotted `lag` rounds before the round that reported it."""
    series = []
    for name in _list_client_names(record):
        values = {
            max(round_index - lag, 0): get_value(results.get(name, _EMPTY_RESULT))
            for round_index, results in enumerate(record.round_results)
        }
        if points := {round_index: value for round_index, value in values.items() if value is not None}:
            series.append(Series(name, list(points), list(points.values())))
    return series
