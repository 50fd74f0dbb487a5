"""In-memory substitutes for an interactive standard error."""

import io

from ipykernel.iostream import OutStream


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    set_parent = OutStream.set_parent
