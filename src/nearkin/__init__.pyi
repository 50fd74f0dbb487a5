from . import metrics as metrics
from .auto.estimators import AutoKNNClassifier as AutoKNNClassifier
from .auto.estimators import AutoKNNRegressor as AutoKNNRegressor
from .estimators.classification import KNeighborsClassifier as KNeighborsClassifier
from .estimators.classification import RadiusNeighborsClassifier as RadiusNeighborsClassifier
from .estimators.dann import DANNClassifier as DANNClassifier
from .estimators.density import KernelDensity as KernelDensity
from .estimators.graph import KNeighborsTransformer as KNeighborsTransformer
from .estimators.graph import RadiusNeighborsTransformer as RadiusNeighborsTransformer
from .estimators.graph import kneighbors_graph as kneighbors_graph
from .estimators.graph import radius_neighbors_graph as radius_neighbors_graph
from .estimators.imputation import KNNImputer as KNNImputer
from .estimators.metric_learning import (
    NeighborhoodComponentsAnalysis as NeighborhoodComponentsAnalysis,
)
from .estimators.outliers import LocalOutlierFactor as LocalOutlierFactor
from .estimators.prototypes import CondensedNearestNeighbors as CondensedNearestNeighbors
from .estimators.prototypes import EditedNearestNeighbors as EditedNearestNeighbors
from .estimators.reexports import VALID_METRICS as VALID_METRICS
from .estimators.reexports import VALID_METRICS_SPARSE as VALID_METRICS_SPARSE
from .estimators.reexports import NearestCentroid as NearestCentroid
from .estimators.reexports import sort_graph_by_row_values as sort_graph_by_row_values
from .estimators.regression import KNeighborsRegressor as KNeighborsRegressor
from .estimators.regression import RadiusNeighborsRegressor as RadiusNeighborsRegressor
from .estimators.unsupervised import NearestNeighbors as NearestNeighbors
from .indexes import BallTree as BallTree
from .indexes import BruteForce as BruteForce
from .indexes import DiskRows as DiskRows
from .indexes import KDTree as KDTree
from .indexes.ann.named import HNSW as HNSW
from .indexes.ann.named import IVFPQ as IVFPQ
from .indexes.ann.named import LSH as LSH
from .indexes.keyed.index import KeyedIndex as KeyedIndex
from .model_selection.estimators import KNeighborsClassifierCV as KNeighborsClassifierCV
from .model_selection.estimators import KNeighborsRegressorCV as KNeighborsRegressorCV
from .neighbors import Neighbors as Neighbors

__version__: str
from . import datasets as datasets
from . import distributed as distributed
from . import plot as plot
from . import theory as theory
from . import tracing as tracing
from .cleaning.imputation import impute_table as impute_table
from .cleaning.outliers import rank_outliers as rank_outliers
from .diagnostics.audit import audit as audit
from .diagnostics.explain import explain as explain
from .exceptions import ModelFileError as ModelFileError
from .join.search import nearest_rows as nearest_rows
from .precompilation.warm_up import compile_kernels as compile_kernels
from .storage import load as load
from .storage import save as save
from .table_model.model import TableModel as TableModel
from .tables.errors import TableError as TableError
from .tables.errors import TableWarning as TableWarning
from .tables.reading import read_table as read_table
from .tracing import trace as trace
