"""A `hsitool` command that starts at once, for scripts that run it dozens of times.

It hands its arguments, folder, environment and streams to a server that has imported everything, and that forks for
each command. So commands are still processes of their own, joined by real pipes.

Usage: python -m tests.warm FOLDER, which puts the command there, says so, and serves until its stdin closes.
"""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import select
import socket
import socketserver
import sys
import traceback
from pathlib import Path
from subprocess import PIPE, Popen

COMMAND = """#!/bin/sh
'''exec' "{python}" -IS "$0" "$@" #'''
import json, os, socket, sys

request = json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode() + b"\\n"
os.chdir(os.path.dirname(__file__))  # a socket's path must be short
with socket.socket(socket.AF_UNIX) as server:
    server.connect("socket")
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(request)
    sys.exit(int(server.recv(8) or 137))
"""


class Command(socketserver.StreamRequestHandler):
    def handle(self):
        from hsitool.cli import main

        for number, stream in enumerate(socket.recv_fds(self.request, 1, 3)[1]):
            os.dup2(stream, number)
            os.close(stream)
        sys.stdin, sys.stdout = os.fdopen(0), os.fdopen(1, "w")  # the old ones remember what they were
        sys.argv, folder, environment = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        try:
            main()
        except SystemExit as end:
            status = end.code or 0
        except Exception:
            traceback.print_exc()
            status = 1
        sys.stdout.flush()
        sys.stderr.flush()
        self.wfile.write(b"%d" % status)


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 64


def preload():
    """Nothing may be computed here, since threads and CUDA do not survive a fork."""
    import hsitool

    for module in pkgutil.walk_packages(hsitool.__path__, "hsitool."):
        if module.name != "hsitool.__main__":
            importlib.import_module(module.name)
    for name in ("torch._dynamo", "sklearn.svm", "sklearn.ensemble", "mlxtend.frequent_patterns"):
        importlib.import_module(name)
    gc.freeze()


@contextlib.contextmanager
def serving(folder):
    """The command lies in `folder`, and works, for as long as this lasts."""
    arguments, pipes = [sys.executable, "-m", "tests.warm", folder], {"stdin": PIPE, "stdout": PIPE}
    with Popen(arguments, cwd=Path(__file__).parents[1], **pipes) as server:
        assert server.stdout.readline() == b"ready\n"
        yield


def serve(folder):
    preload()
    os.chdir(folder)
    Path("hsitool").write_text(COMMAND.format(python=sys.executable))
    Path("hsitool").chmod(0o755)
    with Server("socket", Command) as server:
        print("ready", flush=True)
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            server.handle_request()
            server.collect_children()


if __name__ == "__main__":
    serve(sys.argv[1])
