"""The exception types that several packages raise."""


class ParameterError(ValueError, TypeError):
    """A parameter has the wrong type or value. As in scikit-learn, it is both kinds of error."""


class ModelFileError(ValueError):
    """A model file or pickle is damaged, foreign, or of a newer format version."""
