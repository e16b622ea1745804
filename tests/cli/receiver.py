"""A web server on loopback that notes what is posted to it."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def receiver(*statuses: int, retry_after: str = ""):
    """Yield its URL, and the headers and JSON of each post. After `statuses` it answers 200."""
    posts, answers = [], iter(statuses)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.headers["Received-At"] = str(time.monotonic())
            posts.append((self.headers, json.loads(body)))
            self.send_response(next(answers, 200))
            self.send_header("Location", "/moved")
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/secret", posts
        finally:
            server.shutdown()
