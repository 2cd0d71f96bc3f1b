"""Running the `megatok` command as a user would."""

import subprocess
import sys

from megatok.tools.cli import _parser

COMMAND = [sys.executable, "-m", "megatok"]


def megatok(*arguments, fails=False, **options):
    """The finished process. It must succeed, or with `fails` end in one error and no traceback."""
    options = {"text": True, "timeout": 240, **options}
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, **options)
    assert (done.returncode != 0) == fails, done.stderr
    assert "Traceback" not in str(done.stderr), done.stderr
    return done


def command_parser(name):
    (commands,) = [each for each in _parser(name)._actions if each.choices]
    return commands.choices[name]
