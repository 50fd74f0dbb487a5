"""Issue notes about a table as warnings."""

import os
import warnings

import nearkin
from nearkin.tables.errors import TableWarning
from nearkin.tables.messages import Text

_PACKAGE_DIRECTORY = os.path.dirname(nearkin.__file__)


class ExcludedColumnWarning(TableWarning):
    """`fit` did not use some columns as features, although no option excluded them."""


def warn_about_table(message: Text, category: type[TableWarning] = TableWarning) -> None:
    """Issue a warning that points to the caller's code."""
    warnings.warn(category(message), skip_file_prefixes=(_PACKAGE_DIRECTORY,))
