"""A web server in a process of its own."""

import contextlib
import os
import socket
import subprocess
import sys

from .servers import HOST, reserve_port, wait_for
from .workers import ROOT


class WebServer(contextlib.ExitStack):
    def __init__(self, *command, **environment):
        """Runs Python with `command` and then a port."""
        super().__init__()
        port = reserve_port(self)
        self.url = f"http://{HOST}:{port}"
        self.process = self.enter_context(
            subprocess.Popen(
                [sys.executable, *command, str(port)],
                cwd=ROOT,
                env=os.environ | environment,
                stdout=subprocess.DEVNULL,
            )
        )
        self.callback(self.process.kill)

        def listening():
            assert self.process.poll() is None
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        wait_for(listening)
