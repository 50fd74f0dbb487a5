"""`TableModel`: the automatic model, with the table that it was fitted to.

Fitting, explaining and reporting import their modules on first use, so that a saved model predicts
without importing scikit-learn.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import polars as pl

from nearkin.table_model.output_paths import check_not_table_path, check_output_paths
from nearkin.table_model.prediction import stream_predictions
from nearkin.table_model.reporting import warn_about_table
from nearkin.table_model.row_ids import RowId, find_id_positions, format_ids
from nearkin.table_model.state import TableModelState
from nearkin.table_model.summary import summarize_model
from nearkin.table_model.targets import Task
from nearkin.table_model.threshold import Threshold, ThresholdLike
from nearkin.table_model.updates import add_rows, read_listed_ids, remove_rows
from nearkin.tables.options import ReadOptions, as_name_tuple
from nearkin.tables.reading import read_table
from nearkin.tables.sources import Source
from nearkin.tables.writing import write_table
from nearkin.utils.filesystem import FilePath
from nearkin.utils.parallel import get_writer_lock
from nearkin.utils.state import Serializable, StateDict, set_module
from nearkin.utils.validation import check_parameter, check_positive_int

if TYPE_CHECKING:
    from nearkin.auto.estimators import AutoKNN
    from nearkin.table_model.audit import TableAudit
    from nearkin.table_model.explanation import ExplainedRow


def _check_coverage(coverage: float) -> None:
    check_parameter(0 < coverage < 1, "coverage", coverage, "between 0 and 1, such as 0.9")


def _explain_rows(
    state: TableModelState,
    table: Source,
    ids: RowId | Iterable[RowId] | None,
    top: int | None,
    coverage: float,
    read_options: ReadOptions,
) -> Iterator[ExplainedRow]:
    from nearkin.table_model.explanation import explain_new_rows, explain_training_rows

    if top is not None:
        check_positive_int("top", top)
    _check_coverage(coverage)
    requested_ids = None if ids is None else format_ids(ids)
    if table is None:
        return explain_training_rows(state, requested_ids, top, coverage)
    return explain_new_rows(state, table, read_options, requested_ids, top, coverage)


@set_module("nearkin")
class TableModel(Serializable):
    """A tuned k-NN model that reads raw tables, and reports in terms of their ids and columns.

    Create one with `TableModel.fit` or `nearkin.load`. A *table* is any source that
    `nearkin.read_table` accepts, and `**read_options` are that function's options. Notes about a
    table, such as skipped rows or drift, are issued as a `TableWarning`.

    `add` and `remove` are atomic. Any number of threads may predict or explain meanwhile: each
    call, streaming or not, uses the version of the model that it started with.

    Examples
    --------
    >>> import polars as pl
    >>> import nearkin as nk
    >>> table = pl.DataFrame({"mass": [1.5, 2, 2.5, 8, 8.5, 9], "size": list("SSSLLL")})
    >>> model = nk.TableModel.fit(table, "size", k=1)
    >>> model.predict(pl.DataFrame({"mass": [2.2, 8.8]}))["prediction"].to_list()
    ['S', 'L']
    >>> model.add(pl.DataFrame({"mass": [5.0], "size": ["M"]}))
    ['7']
    >>> next(model.explain(pl.DataFrame({"mass": [5.1]}))).neighbors[0].id
    '7'
    >>> model.remove("7")
    1
    """

    _STATE_ATTRIBUTES = ("_state",)

    def __init__(self, state: TableModelState) -> None:
        self._state = state

    @classmethod
    def fit(
        cls,
        table: Source,
        target: str,
        *,
        task: Task | None = None,
        id: str | None = None,
        ignore: Sequence[str] = (),
        show: Sequence[str] = (),
        group: str | None = None,
        time: str | None = None,
        latitude: str | None = None,
        longitude: str | None = None,
        easting: str | None = None,
        northing: str | None = None,
        roles: Mapping[str, str] | None = None,
        k: int | None = None,
        metric: str | None = None,
        balanced: bool = False,
        seed: int | None = None,
        progress: bool = False,
        **read_options: Unpack[ReadOptions],
    ) -> Self:
        """Tune a model of the column `target`, and cross-validate it.

        Parameters
        ----------
        table : table of shape (n_rows, n_columns)
            Rows with a missing target are excluded.
        target : str
            The column to predict.
        task : {"classification", "regression"}, optional
            By default, text or up to 20 distinct integers are classes.
        id : str, optional
            The column of row ids. By default a pandas frame's named index, or the first column
            that looks like ids, or a unique index other than 0, 1, ..., or row numbers from 1.
        ignore : list of str
            Columns that are neither used nor stored.
        show : list of str
            Columns, such as an address, that are stored for explanations but are not features.
        group : str, optional
            The column that marks related rows, such as one person's. They share a fold.
        time : str, optional
            The column that orders rows. Held-out rows are predicted from earlier rows only.
        latitude, longitude : str, optional
            Columns of geographic coordinates, in degrees.
        easting, northing : str, optional
            Columns of projected coordinates, which share one scale.
        roles : dict, optional
            Overrides the inferred role of a column, such as ``{"zone": "category"}``.
        k : int, optional
            The number of neighbors. Tuned by default.
        metric : str, optional
            "euclidean", "manhattan", "chebyshev", "cosine" or "haversine". Tuned by default.
        balanced : bool, default=False
            Give every class the same total weight.
        seed : int, optional
            The random seed of the folds. Results are reproducible without it.
        progress : bool, default=False
            Show a progress bar on a terminal.

        Returns
        -------
        TableModel

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.target
        'size'
        """
        from nearkin.table_model.fitting import FitOptions, fit_table

        options = FitOptions(
            target=target,
            task=task,
            id=id,
            group=group,
            time=time,
            latitude=latitude,
            longitude=longitude,
            easting=easting,
            northing=northing,
            ignore=as_name_tuple(ignore),
            show=as_name_tuple(show),
            roles=roles or {},
            k=k,
            metric=metric,
            balanced=balanced,
            seed=seed,
            progress=progress,
        )
        return cls(fit_table(table, options, read_options))

    def __len__(self) -> int:
        return len(self._state.rows)

    def __repr__(self) -> str:
        return f"<TableModel of {self.target!r}, with {len(self):,} rows>"

    @property
    def target(self) -> str:
        """The name of the target column."""
        return self._state.columns.target

    @property
    def positive_class(self) -> str | None:
        """Of two classes, the one that means true or else the rarer; otherwise None."""
        model = self._state.model
        index = model.positive_index
        return None if index is None or model.classes is None else str(model.classes[index])

    @property
    def ids(self) -> list[str]:
        """The ids of the training rows, as text."""
        return self._state.rows.ids.to_list()

    @property
    def estimator(self) -> AutoKNN:
        """A snapshot of the underlying automatic model. Updating it leaves this model unchanged."""
        from nearkin.auto.estimators import wrap_auto_model

        return wrap_auto_model(self._state.model)

    def info(self, *, scores: bool = True) -> dict[str, Any]:
        """Describe the model, as ``nearkin info --json`` does.

        Parameters
        ----------
        scores : bool, default=True
            Include "held_out" and the counts of identical rows, which take a pass over all rows.

        Returns
        -------
        dict
            JSON-compatible data, with the column "roles", the reason for each "excluded" column,
            the ensemble's "votes" and the cross-validated scores in "held_out".

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.info()["target"]
        'size'
        """
        return summarize_model(self._state, scores)

    def score(
        self,
        table: Source,
        *,
        coverage: float = 0.9,
        threshold: ThresholdLike | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> dict[str, Any]:
        """Evaluate the model on a labeled table, as ``nearkin score --json`` does.

        Parameters
        ----------
        table : table of shape (n_queries, n_columns)
            It must have the target column. Rows with a missing target are excluded.
        coverage, threshold
            As for `predict`.

        Returns
        -------
        dict
            The metrics of ``info()["held_out"]``. For regression, "covered" is the fraction of rows
            inside their interval.

        Examples
        --------
        >>> import nearkin as nk
        >>> model = nk.TableModel.fit({"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}, "size", k=1)
        >>> model.score({"mass": [1.7, 8.2], "size": ["S", "S"]})["score"]
        0.5
        """
        from nearkin.table_model.scoring import score_table

        _check_coverage(coverage)
        return score_table(self._state, table, read_options, coverage, threshold)

    def predict(
        self,
        table: Source,
        *,
        coverage: float = 0.9,
        threshold: ThresholdLike | None = None,
        keep: Sequence[str] = (),
        **read_options: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Predict the target for each row of a table.

        Parameters
        ----------
        table : table of shape (n_queries, n_columns)
            Columns are matched by name, and extra ones are ignored.
        coverage : float, default=0.9
            For regression, the fraction of rows whose interval contains the true value.
        threshold : float or dict, optional
            Predict the positive class wherever its probability is at least this. That is the one
            of two classes that means true, or else the rarer. ``{"fraud": 0.2}`` names the class.
        keep : list of str
            Input columns to copy to the result, as written.

        Returns
        -------
        polars.DataFrame with n_queries rows
            The id; the columns `keep`; "prediction"; "probability_CLASS" for each class, or "lower"
            and "upper"; and "unusual", which flags rows that are unlike the training rows.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.predict({"mass": [1.7, 8.2]})["prediction"].to_list()
        ['S', 'L']
        """
        chunks = self.predict_chunks(
            table, coverage=coverage, threshold=threshold, keep=keep, **read_options
        )
        return pl.concat(chunks, how="vertical_relaxed")

    def predict_chunks(
        self,
        table: Source,
        *,
        coverage: float = 0.9,
        threshold: ThresholdLike | None = None,
        keep: Sequence[str] = (),
        progress: bool = False,
        **read_options: Unpack[ReadOptions],
    ) -> Iterator[pl.DataFrame]:
        """Stream the result of `predict`, in memory that does not grow with the file.

        Parameters
        ----------
        table, coverage, threshold, keep
            As for `predict`.
        progress : bool, default=False
            Show a progress bar on a terminal.

        Returns
        -------
        iterator of polars.DataFrame
            Consecutive parts of the result, unaffected by later calls of `add` and `remove`.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> [len(chunk) for chunk in model.predict_chunks({"mass": [1.7, 8.2]})]
        [2]
        """
        _check_coverage(coverage)
        state = self._state
        rule = None if threshold is None else Threshold.resolve(threshold, state.model)
        return stream_predictions(
            state, table, read_options, coverage, rule, as_name_tuple(keep), progress
        )

    def write_predictions(
        self, table: Source, output: FilePath | None = None, **options: Any
    ) -> int:
        """Stream the result of `predict` to a file.

        Parameters
        ----------
        table : table of shape (n_queries, n_columns)
        output : path, optional
            A .csv, .tsv, .jsonl, .xlsx or .parquet file. By default, CSV goes to standard output.
        **options
            As for `predict_chunks`.

        Returns
        -------
        int
            The number of rows written.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.write_predictions({"mass": [1.7, 8.2]}, "predictions.csv")
        2
        """
        check_output_paths([output], [table])
        return write_table(self.predict_chunks(table, **options), output)

    def explain(
        self,
        table: Source = None,
        *,
        ids: RowId | Iterable[RowId] | None = None,
        top: int | None = None,
        coverage: float = 0.9,
        **read_options: Unpack[ReadOptions],
    ) -> Iterator[ExplainedRow]:
        """List the training rows behind each prediction.

        Parameters
        ----------
        table : table of shape (n_queries, n_columns), optional
            By default, the training rows, each predicted from the others.
        ids : id or iterable of ids, optional
            Explain only these rows.
        top : int, optional
            List only this many neighbors, and sum the rest.
        coverage : float, default=0.9
            For regression, that of each row's interval.

        Returns
        -------
        iterator of ExplainedRow

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> next(model.explain({"mass": [1.6]})).neighbors[0].id
        '1'
        """
        return _explain_rows(self._state, table, ids, top, coverage, read_options)

    def write_explanations(
        self,
        path: FilePath,
        table: Source = None,
        *,
        ids: RowId | Iterable[RowId] | None = None,
        top: int = 5,
        coverage: float = 0.9,
        **read_options: Unpack[ReadOptions],
    ) -> int:
        """Write a self-contained HTML page with each prediction and its comparable cases.

        Parameters
        ----------
        path : path
            The file to write. It shows some of the training rows.
        table, ids, top, coverage
            As for `explain`. At most 1,000 rows can be chosen.

        Returns
        -------
        int
            The number of rows explained.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.write_explanations("cases.html", {"mass": [1.6]})
        1
        """
        from nearkin.table_model.explanation_page import write_explanation_page

        check_output_paths([path], [table])
        check_not_table_path(path, "a page", "cases.html")
        state = self._state
        rows = _explain_rows(state, table, ids, top, coverage, read_options)
        return write_explanation_page(path, state, rows)

    def audit(self) -> TableAudit:
        """Find likely label errors and conflicting duplicates, and check that k-NN suits the data.

        Returns
        -------
        TableAudit

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> len(model.audit().flagged)
        0
        """
        from nearkin.diagnostics.audit import audit
        from nearkin.table_model.audit import convert_audit

        state = self._state
        return convert_audit(audit(state.model), state.rows)

    def write_report(self, path: FilePath) -> None:
        """Write a self-contained HTML page with the model's scores, errors and audit.

        Parameters
        ----------
        path : path
            The file to write. It shows some of the training rows.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.write_report("report.html")
        """
        from nearkin.report import write_report

        state = self._state
        write_report(
            path,
            state.model,
            state.rows.cells,
            target=state.columns.target,
            row_ids=state.rows.model_ids,
            names=state.rows.ids.to_list(),
            left_out={
                name: role
                for name, role in state.columns.roles.items()
                if role in ("ignore", "show")
            },
        )

    def add(
        self,
        table: Source,
        *,
        replace: bool = False,
        force: bool = False,
        **read_options: Unpack[ReadOptions],
    ) -> list[str]:
        """Add labeled rows, without tuning again.

        Parameters
        ----------
        table : table of shape (n_new_rows, n_columns)
        replace : bool, default=False
            Replace the stored rows that have the same ids (an upsert), instead of raising an error.
        force : bool, default=False
            Add the rows even if a column seems to be in other units.

        Returns
        -------
        list of str
            The ids of the added rows.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.add({"mass": [5.0], "size": ["M"]})
        ['5']
        """
        columns = self._state.columns
        rows = read_table(table, columns.schema, optional=columns.optional_names, **read_options)
        for note in rows.notes:
            warn_about_table(note)
        with get_writer_lock(self):
            self._state, ids = add_rows(self._state, rows, may_replace=replace, force=force)
        return ids

    def remove(
        self,
        ids: RowId | Iterable[RowId] = (),
        *,
        table: Source = None,
        **read_options: Unpack[ReadOptions],
    ) -> int:
        """Remove training rows. If any id is unknown, nothing is removed.

        Parameters
        ----------
        ids : id or iterable of ids
        table : table, optional
            Lists further ids: in the model's id column, or else in "id" or "row".

        Returns
        -------
        int
            The number of rows removed.

        Examples
        --------
        >>> import nearkin as nk
        >>> table = {"mass": [1.5, 2, 8, 8.5], "size": list("SSLL")}
        >>> model = nk.TableModel.fit(table, "size", k=1)
        >>> model.remove(["1"])
        1
        """
        requested_ids = format_ids(ids)
        if table is not None:
            requested_ids += format_ids(read_listed_ids(table, self._state.columns, read_options))
        with get_writer_lock(self):
            positions = find_id_positions(requested_ids, self._state.rows.ids)
            self._state = remove_rows(self._state, positions)
        return len(positions)

    def get_state(self) -> StateDict:
        """Return the contents of a model file as plain data."""
        return self._state.get_state()

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        """Validate the result of `get_state`, and rebuild the model from it."""
        return cls(TableModelState.from_state(state))
