"""The command that fills the kernel cache."""

from typing import Annotated

from typer import Option

from nearkin.cli.console import print_line


def run_compile(
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="The number of processes. Default: one for each core."),
    ] = None,
) -> None:
    """Compile all kernels now, so that no first use pauses.

    Run it once after an installation from source, or while building a container image.
    """
    from nearkin.precompilation.warm_up import compile_kernels

    print_line(f"The kernels are compiled. Cache directory: {compile_kernels(n_jobs=jobs)}")
