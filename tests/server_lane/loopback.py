"""Starts the lane's servers on loopback."""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

HERE = Path(__file__).parent
TOKEN = "a-key-9f8e7d6c5b4a"
COMMAND = {"mcp": [sys.executable, str(HERE / "mcp_server.py")]}


class Served:
    """The socket outlives the process, so a client that comes while the server starts waits for it."""

    def __init__(self, kind, **variables):
        self._socket, self._kind, self._is_closed = socket.create_server(("127.0.0.1", 0), backlog=1024), kind, False
        self._address, self._variables = self._socket.getsockname(), variables
        url = f"http://127.0.0.1:{self._address[1]}{'/mcp' * (kind == 'mcp')}"
        self.config = {kind: url, "api_key_env": "SERVER_TOKEN"}
        self.start(**variables)

    def start(self, **variables):
        command = [sys.executable, HERE / f"{self._kind}_server.py", str(self._socket.fileno())]
        self._process = subprocess.Popen(command, pass_fds=[self._socket.fileno()], env=os.environ | variables)

    def after_death(self, away):
        """It refuses connections for `away` seconds, and then starts again."""

        def watch():
            self._process.wait()
            if away:
                self._socket.close()
                time.sleep(away)
            if not self._is_closed:
                self._socket = socket.create_server(self._address, backlog=1024) if away else self._socket
                self.start(**self._variables)

        threading.Thread(target=watch, daemon=True).start()

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self._is_closed = True
        self.kill()
        self._socket.close()
