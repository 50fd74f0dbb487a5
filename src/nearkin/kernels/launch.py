"""Call a microkernel from Python, without the GIL."""

from nearkin.jit.compiler import call_microkernel, kernel


@kernel
def run_microkernel(microkernel: int, struct_address: int) -> None:
    call_microkernel(microkernel, struct_address)
