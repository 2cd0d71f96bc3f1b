"""A web server and an FTP server on loopback, each of which serves a folder."""

import logging
import subprocess
import sys
import threading
from collections import deque
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


class FolderHandler(SimpleHTTPRequestHandler):
    """Notes each request, and first gives the replies in `refusals`: a status and headers."""

    def do_GET(self):
        self.server.requests.append(self)
        if self.server.refusals:
            self.reply(*self.server.refusals.popleft())
        else:
            self.serve()

    def serve(self):
        super().do_GET()

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": len(content)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(folder, handler=FolderHandler):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=folder)) as server:
        server.requests, server.refusals = [], deque()
        server.host = f"127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None  # a reader hangs up once it has enough
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def ftp_server(folder):
    """Its host and port. It has a process of its own, since it changes the current folder."""
    command = [sys.executable, __file__, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def _serve_ftp(folder):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    class AnyPassword(DummyAuthorizer):
        def validate_authentication(self, username, password, handler):
            if not self.has_user(username):
                self.add_user(username, password, folder, perm="elradfmw")

    logging.basicConfig(level=logging.CRITICAL)
    FTPHandler.authorizer = AnyPassword()
    server = FTPServer(("127.0.0.1", 0), FTPHandler)
    print(server.address[1], flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve_ftp(sys.argv[1])
