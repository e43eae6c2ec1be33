"""``python -m MODULE`` in a fork of a process that has imported torch, which is most of a short command's time."""

import json
import os
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def warm_python(environment):
    """Gives a function like ``subprocess.run``, whose first word is a module."""
    root, pipes = Path(__file__).parents[2], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], cwd=root, env=environment, **pipes) as server:

        def run(words, cwd, env):
            with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
                print(json.dumps([words, str(cwd), env, out.name, err.name]), file=server.stdin, flush=True)
                return subprocess.CompletedProcess(words, int(server.stdout.readline()), out.read(), err.read())

        yield run


def serve():
    import torch._dynamo  # noqa: F401 - torch imports it to trace a new operator's shapes

    for request in sys.stdin:
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        sys.argv, cwd, environment, out, err = json.loads(request)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        for descriptor, path in enumerate((os.devnull, out, err)):
            os.dup2(os.open(path, os.O_RDWR), descriptor)
        runpy.run_module(sys.argv[0], run_name="__main__")
        return


if __name__ == "__main__":
    serve()
