"""A loopback web server, for an engine to fetch from or to use as its proxy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.cookies += self.headers.get_all("Cookie", [])
        _, is_redirect, location = self.path.partition("/go?to=")
        self.send_response(302 if is_redirect else 200)
        self.send_header("Location", location)
        self.send_header("Set-Cookie", "session=private")
        self.send_header("Content-Length", str(len(self.server.file)))
        self.end_headers()
        self.wfile.write(self.server.file)

    def log_message(self, *_):
        pass


@contextmanager
def media_site(file, address="127.0.0.1"):
    """`/go?to=URL` redirects, and any other path gives the file."""
    with ThreadingHTTPServer((address, 0), _Handler) as site:
        site.file = file
        site.paths = []
        site.cookies = []
        site.url = f"http://{address}:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield site
        finally:
            site.shutdown()
