"""The part of Google Cloud Storage's JSON API that TensorStore uses, in memory and on loopback."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

PAGE = 7


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        self.requests = []
        """The method, and the object's name or else "list"."""
        self.generations = itertools.count(1)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url, objects = urlsplit(self.path), self.server.objects
        query = dict(parse_qsl(url.query))
        name = query.get("name") or unquote(re.fullmatch(r"(?:/upload)?/storage/v1/b/[^/]+/o/?(.*)", url.path)[1])
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, name or "list"))
        if self.command == "POST":
            objects[name] = body, next(self.server.generations)
        if not name:
            return self.send(200, self.listing(query))
        found = objects.pop(name, None) if self.command == "DELETE" else objects.get(name)
        if found is None:
            return self.send(404, {"error": {"code": 404}})
        if self.command == "DELETE":
            return self.send(204, b"")
        if query.get("alt") != "media":
            return self.send(200, describe(name, *found))
        data, headers = found[0], {"x-goog-generation": found[1], "x-goog-metageneration": 1}
        if not (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return self.send(200, data, headers)
        start, stop = int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.send(416, b"")
        return self.send(206, data[start:stop], headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"})

    do_GET = do_POST = do_DELETE = answer

    def listing(self, query):
        first, end = query.get("pageToken") or query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        found = [item for item in sorted(self.server.objects.copy().items()) if first <= item[0] < end]
        more = {"nextPageToken": found[PAGE][0]} if len(found) > PAGE else {}
        return {"items": [describe(name, *stored) for name, stored in found[:PAGE]], **more}

    def send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


def describe(name, data, generation):
    return {"name": name, "size": str(len(data)), "generation": str(generation), "metageneration": "1"}
