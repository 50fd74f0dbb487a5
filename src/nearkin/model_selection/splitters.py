"""scikit-learn's splitters in a saved state: a class name and the constructor's arguments."""

import inspect
from typing import Any

from sklearn import model_selection

_SPLITTER_NAMES = (
    "GroupKFold",
    "GroupShuffleSplit",
    "KFold",
    "LeaveOneGroupOut",
    "LeaveOneOut",
    "LeavePGroupsOut",
    "LeavePOut",
    "PredefinedSplit",
    "RepeatedKFold",
    "RepeatedStratifiedKFold",
    "ShuffleSplit",
    "StratifiedGroupKFold",
    "StratifiedKFold",
    "StratifiedShuffleSplit",
    "TimeSeriesSplit",
)
_SPLITTER_CLASSES = {name: getattr(model_selection, name) for name in _SPLITTER_NAMES}
_NAME_BY_CLASS = {splitter_class: name for name, splitter_class in _SPLITTER_CLASSES.items()}


def serialize_splitter(cv: object) -> object:
    """Return a dict for one of scikit-learn's splitters, and any other `cv` unchanged."""
    if type(cv) not in _NAME_BY_CLASS:
        return cv
    attributes = vars(cv) | getattr(cv, "cvargs", {})  # where repeated splitters keep n_splits
    arguments = {name: attributes[name] for name in inspect.signature(type(cv)).parameters}
    return {"splitter": _NAME_BY_CLASS[type(cv)], "parameters": arguments}


def deserialize_splitter(saved: Any) -> object:
    if not isinstance(saved, dict):
        return saved
    return _SPLITTER_CLASSES[saved["splitter"]](**saved["parameters"])
