"""A webhook on loopback, which keeps what it is sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == f"/hooks/{Webhook.KEY}"
        self.server.texts.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["text"])
        self.send_response(self.server.status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Webhook(HTTPServer):
    KEY = "T0KEN-of-the-lab"

    def __init__(self, status=200):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.texts = status, []
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/{self.KEY}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
