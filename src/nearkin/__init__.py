"""nearkin: fast k-nearest neighbours, exact unless a recall is asked for.

Four ideas carry the library, and each is written once:

- A **vector store** (`indexes.store`) is stored rows plus a metric (`metrics`). One float64
  formula with a fixed order of summation gives every reported distance.
- A **searcher** (`indexes`) is a scan, a tree or a graph. It only generates candidates.
- The **result handler** alone applies filters and the order (distance, row id).
- **Neighbors** (`neighbors`) is the result, and all that voting and tuning consume.

Imports run one way, from the command line down to the kernels; docs/architecture.md has the layers.
The public names are listed in `__init__.pyi` and load on first use, so that the command line
starts quickly.
"""

import os
import sys

import lazy_loader

# joblib needs two modules that cannot be imported once the main thread has returned, and a thread
# that outlives it may be the first to use a lazily loaded name. The command line has no such
# thread, and the imports would slow `nearkin --help` by a fifth.
_program = next(iter(sys.orig_argv[-len(sys.argv) :]), "")  # a script's path, or a module's name
if os.path.basename(_program) not in ("nearkin", "nearkin.exe", "nearkin.cli"):
    import concurrent.futures.process
    import concurrent.futures.thread  # noqa: F401

__version__ = "0.3.0"
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# `help` and `import *` load every listed name, and `distributed` needs an extra.
__all__ = [name for name in _names if name != "distributed"]


def __dir__() -> list[str]:
    return list(__all__)
