"""The records that `trace` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nearkin.indexes import Index
from nearkin.metrics import Metric
from nearkin.metrics.minkowski import Minkowski
from nearkin.utils.arrays import Array, Bools, Floats, Ints, Rows


class Node(NamedTuple):
    """A node of a tree.

    Attributes
    ----------
    number : int
        The node's index. The children of node i are 2i + 1 and 2i + 2.
    ids : ndarray of shape (n_rows,)
        The rows in its subtree.
    feature : int or None
        The split feature; None for a leaf.
    split : float or None
        The minimum of `feature` in the right child.
    box : ndarray of shape (2, n_features) or None
        In a KD-tree, the lower and upper corner of the rows' bounding box.
    ball : (ndarray of shape (n_features,), float) or None
        In a ball tree, the center and the radius.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
    >>> trace = nk.trace(model, query, names=names)
    >>> trace.trees[0].nodes[0].feature
    0
    """

    number: int
    ids: Ints
    feature: int | None
    split: float | None
    box: Floats | None
    ball: tuple[Floats, float] | None

    @property
    def depth(self) -> int:
        """The number of edges from the root."""
        return (self.number + 1).bit_length() - 1


class Step(NamedTuple):
    """One node visit. A node is pruned only if `bound` exceeds `limit`.

    The converse does not hold, because bound checks have a cost: the search descends to its first
    leaf without any, always scans that leaf, and for a large k lowers `limit` in batches.

    Attributes
    ----------
    action : {"descend", "scan", "prune"}
    node : int
        The node's `number`.
    bound : float
        A lower bound on the distance to any row in the node.
    limit : float
        The pruning threshold: the current k-th distance (infinite until k rows are found), or the
        search radius.
    ids, distances : ndarray of shape (n_scanned,)
        For a scan, the leaf's rows, nearest first. Otherwise empty.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
    >>> trace = nk.trace(model, query, names=names)
    >>> trace.trees[0].steps[0].action
    'descend'
    """

    action: Literal["descend", "scan", "prune"]
    node: int
    bound: float
    limit: float
    ids: Ints
    distances: Floats


@dataclass(frozen=True, eq=False)
class TreeSearch:
    """A tree and one traversal of it, in the tree's coordinates (unit vectors for cosine).

    Attributes
    ----------
    nodes : dict of int to Node
        By `number`, in preorder.
    steps : list of Step
    ids : ndarray of shape (n_rows,)
    points : ndarray of shape (n_rows, n_features)
        The coordinates of each of `ids`.
    query : ndarray of shape (n_features,)
    norm : Metric
        The distance between coordinates.
    reach : float
        The final pruning radius, in `norm`.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
    >>> trace = nk.trace(model, query, names=names)
    >>> len(trace.trees[0].nodes)
    7
    """

    nodes: dict[int, Node]
    steps: list[Step]
    ids: Ints
    points: Floats
    query: Floats
    norm: Metric
    reach: float


@dataclass(frozen=True, eq=False)
class Vote:
    """The aggregation of the neighbors into a prediction.

    Attributes
    ----------
    targets : ndarray of shape (n_rows,)
        The label or target value of each row of the trace.
    weights : ndarray of shape (n_rows,)
        Each row's weight; 0 unless it is a neighbor.
    prediction : label or float
    totals : dict
        The sum of the weights, by class. Empty for regression.
    shares : dict
        The predicted probability, by class. Empty for regression.
    tie_rule : str or None
        The `tied_votes` rule, if it broke a tie.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
    >>> trace = nk.trace(model, query, names=names)
    >>> trace.vote.totals
    {'A': 1.0, 'B': 2.0}
    """

    targets: Array
    weights: Floats
    prediction: Any
    totals: dict[Any, float]
    shares: dict[Any, float]
    tie_rule: str | None


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """One query's search and vote. Print it, or plot it with `nearkin.plot`.

    Attributes
    ----------
    ids, distances : ndarray of shape (n_rows,)
        Every row that the query could have found, nearest first.
    is_neighbor : ndarray of shape (n_rows,), dtype bool
        Whether each row is among the k nearest, or within the radius.
    radius : float or None
        The farthest neighbor's distance, or the search radius. None for an adaptive metric.
    vote : Vote or None
        None for a search without labels or targets.
    method : str
        The search algorithm.
    distances_computed : int
        The number of exact distances that the search computed. The trace computes the others.
    trees : list of TreeSearch
        One traversal per tree. After `add`, an index can have several.
    index : Index
        The searched index, as it was then. Later updates of the model do not change it.
    query : {ndarray, sparse array} of shape (1, n_features)
        The query as the index received it, after any scaling.
    names : sequence or None
        A display name for each row id.

    Examples
    --------
    >>> import nearkin as nk
    >>> X, y, query, names = nk.datasets.bean_pods()
    >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
    >>> trace = nk.trace(model, query, names=names)
    >>> trace.neighbors
    array([0, 1, 2])
    """

    ids: Ints
    distances: Floats
    is_neighbor: Bools
    radius: float | None
    vote: Vote | None
    method: str
    distances_computed: int
    trees: list[TreeSearch]
    index: Index
    query: Rows
    names: Sequence[Any] | None

    @property
    def neighbors(self) -> Ints:
        """The ids of the neighbors, nearest first."""
        return self.ids[self.is_neighbor]

    @property
    def metric(self) -> str:
        """The name of the metric."""
        metric = self.index.metric
        return f"minkowski p = {metric.p:g}" if type(metric) is Minkowski else metric.name

    def name(self, row_id: int) -> str:
        """Return a row's display name: its entry in `names`, or else its id.

        Returns
        -------
        str

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y, query, names = nk.datasets.bean_pods()
        >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
        >>> trace = nk.trace(model, query, names=names)
        >>> trace.name(0)
        'P1'
        """
        return str(row_id if self.names is None else self.names[row_id])

    def text(self, max_lines: int | None = 20) -> str:
        """Format the trace as plain-text tables.

        Parameters
        ----------
        max_lines : int or None, default=20
            The maximum number of rows in each table; None for no limit.

        Returns
        -------
        str

        Examples
        --------
        >>> import nearkin as nk
        >>> X, y, query, names = nk.datasets.bean_pods()
        >>> model = nk.KNeighborsClassifier(3, algorithm="kd_tree", leaf_size=2).fit(X, y)
        >>> trace = nk.trace(model, query, names=names)
        >>> "P1" in trace.text(max_lines=5)
        True
        """
        from nearkin.tracing.formatting import format_trace

        return format_trace(self, max_lines)

    def __repr__(self) -> str:
        return self.text()
