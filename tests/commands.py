"""Run the command line or a Python program, in this process or in a subprocess."""

import os
import subprocess
import sys
from unittest.mock import patch

from fastrater.cli import main


def run_command(capsys, *arguments):
    """Run a command in this process, and return its exit code, standard output and standard error."""
    with patch.object(sys, "argv", ["fastrater", *map(str, arguments)]):
        try:
            main()
        except SystemExit as system_exit:
            return (system_exit.code, *capsys.readouterr())


def start_command(*arguments, setup="pass"):
    """Start a command in a subprocess, after the statement `setup`.

    The SIGINT handler is restored first, since a shell's background jobs ignore that signal.
    """
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += f"from fastrater.inference import sampling; {setup}; from fastrater.cli import main; main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def run_python(program, *arguments, cwd=None, **variables):
    """Run source code or a script with additional environment variables, assert success, and return its output."""
    command = [sys.executable, *(["-c", program] if isinstance(program, str) else [program]), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=400)
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()
