"""A self-contained HTML report on an automatic model.

`summary` and `content` compute the page's values, `charts` selects what `figures` draws, and
`templates` renders the files in `pages`.
"""

from collections.abc import Mapping
from typing import Any

import narwhals.stable.v2 as nw
from numpy.typing import ArrayLike

from nearkin.auto.estimators import AutoKNN, get_auto_model
from nearkin.auto.model import AutoModel
from nearkin.auto.scores import HeldOutScores
from nearkin.diagnostics.audit import Audit
from nearkin.diagnostics.audit import audit as audit_model
from nearkin.diagnostics.formatting import format_distance
from nearkin.report import charts, content, figures
from nearkin.report.rows import DisplayRows
from nearkin.report.summary import build_summary
from nearkin.report.templates import write_page
from nearkin.utils.filesystem import FilePath, check_writable

__all__ = ["write_report"]

_MAX_BASELINE_FOR_CURVE = 0.85  # above this accuracy, the error rate hardly depends on k


def write_report(
    path: FilePath,
    model: AutoKNN | AutoModel,
    rows: Any,
    scores: HeldOutScores | None = None,
    *,
    target: str = "the target",
    row_ids: ArrayLike | None = None,
    names: ArrayLike | None = None,
    title: str | None = None,
    audit: Audit | None = None,
    left_out: Mapping[str, str] | None = None,
) -> None:
    """Write an HTML page with a model's held-out scores, worst errors and audit.

    Parameters
    ----------
    path : str or path
        The file to write.
    model : fitted AutoKNNClassifier or AutoKNNRegressor
    rows : data frame of shape (n_rows, n_columns)
        The training rows in their original form. The page shows some of them.
    scores : HeldOutScores, optional
        `model.held_out_scores()`, if already computed.
    target : str, default="the target"
        The name of the predicted column.
    row_ids : array-like of shape (n_rows,), optional
        The model's id for each of `rows`; by default their positions.
    names : array-like of shape (n_rows,), optional
        A display name for each of `rows`; by default its id.
    title : str, optional
    audit : Audit, optional
        `nearkin.audit(model)`, if already computed.
    left_out : dict of str to str, optional
        The role, such as "ignore", of each column that was dropped before `fit`. A column with the
        role "show" is listed first wherever the page quotes a row.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> import nearkin as nk
    >>> import polars as pl
    >>> X = pl.DataFrame({"length": [(7 * row) % 50 / 10 for row in range(50)]})
    >>> model = nk.AutoKNNClassifier(time_budget=0).fit(X, X["length"] > 2)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_report(path := pathlib.Path(directory, "report.html"), model, X, target="size")
    ...     "Predicting size" in path.read_text("utf-8")
    True
    """
    if not isinstance(model, AutoKNN | AutoModel):
        raise TypeError(f"model must be an automatic model, not a {type(model).__name__}.")
    frame = nw.from_native(rows, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(f"rows must be a data frame, not a {type(rows).__name__}.")
    check_writable(path)
    state = model if isinstance(model, AutoModel) else get_auto_model(model)
    left_out = left_out or {}
    shown_columns = [name for name, role in left_out.items() if role == "show"]
    display_rows = DisplayRows(state, frame, target, row_ids, names, shown_columns)
    scores = scores or state.compute_scores()
    audit = audit or audit_model(state)
    is_classification = scores.classes is not None
    if is_classification:
        task_charts, legend = charts.build_classification_charts(scores)
    else:
        task_charts = charts.build_regression_charts(state, scores)
        legend = []
    curve = None
    if not is_classification or scores.baseline <= _MAX_BASELINE_FOR_CURVE:
        curve = figures.render_error_curve(audit.curve, audit.k, is_classification)

    write_page(
        path,
        "report.html",
        title=title or f"Predicting {target}",
        target=target,
        row_count=len(state.ids),
        ignored=dict([*left_out.items(), *state.ignored.items()]),
        votes=state.describe(),
        format_distance=format_distance,
        audit=audit,
        summary=build_summary(scores, audit, target, state.count_duplicates()),
        charts=task_charts,
        legend=legend,
        curve=curve,
        classes=content.build_class_tables(scores) if is_classification else None,
        columns=content.list_top_columns(audit),
        shown_columns=display_rows.columns,
        mistakes=content.list_worst_errors(state, scores, display_rows),
        suspects=content.list_suspects(audit, display_rows, is_classification),
        conflicts=content.list_conflicts(audit, display_rows),
    )
