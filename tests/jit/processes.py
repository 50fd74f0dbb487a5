"""Run scripts in new interpreters."""

import os
import subprocess
import sys


def start_script(script, *arguments, **environment):
    command = [sys.executable, "-W", "error", "-c", script, *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def wait_for_output(process):
    output, _ = process.communicate(timeout=300)
    assert process.returncode == 0
    return output.strip()


def run_script(script, *arguments, **environment):
    return wait_for_output(start_script(script, *arguments, **environment))
