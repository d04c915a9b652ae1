"""An HTTP server on loopback and a file system over local files, which both record and can misbehave."""

import gzip
import http.server
import threading
import traceback
import zlib
from contextlib import contextmanager
from urllib.parse import quote, unquote, urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile


class Files(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server, path = self.server, quote(unquote(urlsplit(self.path).path))
        server.requests.append((self.command, self.path, self.headers))
        body = server.files.get(self.path, server.files.get(path))
        if (
            body is None
            and server.lists
            and (names := [n for n in server.files if n.startswith(f"{path.rstrip('/')}/")])
        ):
            below = {"".join(name.removeprefix(path).lstrip("/").partition("/")[:2]) for name in names}
            links = "".join(f'<a href="{server.link(name)}">x</a>' for name in [*server.more_links, *below])
            return self.reply(server.status(self) or 200, links.encode(), {"Content-Type": "text/html"})
        if status := server.status(self) or (server.absent if body is None else None):
            return self.reply(status, b"no", {})
        headers = {"Content-Type": "application/octet-stream"}
        headers |= {"ETag": f'"{zlib.crc32(body)}"'} if server.etags else {}
        if server.compresses and "gzip" in self.headers.get("Accept-Encoding", ""):
            return self.reply(200, gzip.compress(body), headers | {"Content-Encoding": "gzip"})
        if server.ranges and "Range" in self.headers:
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.reply(206, body[start : last + 1], headers)
        return self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response_only(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.longest])
            self.close_connection |= len(body) > self.server.longest


class Web(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    link, more_links = str, ()
    lists, ranges, compresses, absent = True, True, False, 404
    etags, longest = True, 2**40  # a longer reply is cut

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Files)
        self.files, self.requests, self.status = {}, [], lambda request: None
        self.host = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.host}"

    def upload(self, folder):
        self.files |= {f"/d/{path.name}": path.read_bytes() for path in folder.iterdir()}

    def handle_error(self, *_):
        """A client that only wants the headers hangs up."""


@contextmanager
def serving():
    with Web() as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()


class Watched(fsspec.AbstractFileSystem):
    """Like hf://, it has no `cat_file` of its own. Like sftp://, it leaves the host out of its names.

    `watched://HOST/a` is the local file `root/HOST/a`. `hook` is called before each request.
    """

    protocol, root_marker, cachable = "watched", "/", False
    root = hook = None

    def __init__(self, host="", **options):
        super().__init__(**options)
        self.base = f"{self.root}/{host}"

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(path).path.rstrip("/") if "://" in path else path.rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": urlsplit(path).hostname}

    def ls(self, path, detail=True, **_):
        type(self).hook(self, "ls", path)
        found = LocalFileSystem().ls(self.base + path, detail=True)
        return [info | {"name": info["name"].removeprefix(self.base)} for info in found]

    def info(self, path, **_):
        type(self).hook(self, "info", path)
        return LocalFileSystem().info(self.base + path) | {"name": path}

    def _open(self, path, mode="rb", **_):
        return WatchedFile(self, path, size=LocalFileSystem().size(self.base + path))


class WatchedFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        type(self.fs).hook(self.fs, "read", self.path, start, end)
        return LocalFileSystem().cat_file(self.fs.base + self.path, start, end)


def everything_said(error):
    """The traceback, and every exception behind it, even those that a traceback hides."""
    text = "".join(traceback.format_exception(error))
    while error:
        text += f"{error!r} {vars(error)}"
        error = error.__cause__ or error.__context__
    return text
