"""As much of GCS, Azure and WebHDFS as their real clients need, on loopback."""

import http.server
import json
import re
import threading
import zlib
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit


class Service(http.server.BaseHTTPRequestHandler):
    """`answer` gives a reply's status, body and headers, from the server's `files`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url, self.files = urlsplit(self.path), self.server.files
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, body, headers = self.answer(unquote(url.path), dict(parse_qsl(url.query)))
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body), "Content-Type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def below(self, prefix, delimiter="/"):
        """The names of the files and of the folders that a listing gives."""
        rests = sorted(name.removeprefix(prefix) for name in self.files if name.startswith(prefix))
        folders = {prefix + rest.partition("/")[0] + "/" for rest in rests if delimiter and "/" in rest}
        return [prefix + rest for rest in rests if not (delimiter and "/" in rest)], sorted(folders)

    def ranged(self, data, header):
        start, last = map(int, self.headers[header].removeprefix("bytes=").split("-"))
        part = data[start : last + 1]
        return 206, part, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}


class Gcs(Service):
    """One bucket, to read."""

    def answer(self, path, query):
        name = path.partition("/o/")[2]
        if path.endswith("/o"):
            names, folders = self.below(query.get("prefix", ""), query.get("delimiter"))
            return 200, {"kind": "storage#objects", "items": list(map(self.item, names)), "prefixes": folders}, {}
        if name not in self.files:
            return 404, {"error": {"code": 404, "message": "No such object"}}, {}
        if query.get("alt") != "media":
            return 200, self.item(name), {}
        return self.ranged(self.files[name], "Range") if "Range" in self.headers else (200, self.files[name], {})

    def item(self, name):
        data = self.files[name]
        return {"kind": "storage#object", "name": name, "size": str(len(data)), "etag": str(zlib.crc32(data))}


class Azure(Service):
    """One container. A copy is an empty blob until it has been asked about twice, and fails if its source goes."""

    def answer(self, path, query):
        server, name = self.server, self.blob(path)
        if query.get("comp") == "list":
            return 200, self.listing(query), {"Content-Type": "application/xml"}
        if not name:
            return 200, b"", {}
        if self.command == "PUT":
            return self.put(name, query)
        if name not in self.files:
            return 404, b"", {"x-ms-error-code": "BlobNotFound"}
        if self.command == "DELETE":
            del self.files[name]
            server.pending.pop(name, None)
            return 202, b"", {}
        if (copy := server.pending.get(name)) and (source := copy.pop()) in self.files and not server.stalls(source):
            self.files[name] = self.files[source]
        headers = {"x-ms-blob-type": "BlockBlob", "ETag": f'"{zlib.crc32(self.files[name])}"'}
        if self.command == "HEAD":
            return 200, self.files[name], headers
        status, part, more = self.ranged(self.files[name], "x-ms-range")
        return status, part, headers | more

    def blob(self, path):
        return path.partition("/container/")[2]

    def put(self, name, query):
        if source := self.headers["x-ms-copy-source"]:
            self.files[name], self.server.pending[name] = b"", [self.blob(unquote(source)), None]
            return 202, b"", {"x-ms-copy-status": "pending"}
        if query.get("comp") == "block":
            self.server.blocks[query["blockid"]] = self.body
        else:
            blocks = re.findall("<Latest>(.*?)</Latest>", self.body.decode())
            self.files[name] = b"".join(self.server.blocks.pop(block) for block in blocks)
        return 201, b"", {}

    def listing(self, query):
        names, folders = self.below(query.get("prefix", ""), query.get("delimiter"))
        properties = "<Content-Length>{}</Content-Length><Etag>{}</Etag><BlobType>BlockBlob</BlobType>"
        blob = f"<Blob><Name>{{}}</Name><Properties>{properties}</Properties></Blob>"
        items = [blob.format(name, len(self.files[name]), zlib.crc32(self.files[name])) for name in names]
        items += [f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders]
        head = '<EnumerationResults ServiceEndpoint="x" ContainerName="container"><Delimiter>/</Delimiter>'
        return f"{head}<Blobs>{''.join(items)}</Blobs><NextMarker/></EnumerationResults>".encode()


class WebHdfs(Service):
    """A rename onto a file does nothing, and answers false."""

    def answer(self, path, query):
        name, operation = path.removeprefix("/webhdfs/v1").rstrip("/"), query["op"]
        names, folders = self.below(f"{name}/")
        if operation in ("CREATE", "APPEND"):
            if "node" not in query:
                return 307, b"", {"Location": f"http://127.0.0.1:{self.server.server_port}{self.path}&node=1"}
            self.files[name] = (self.files[name] if operation == "APPEND" else b"") + self.body
        elif operation == "RENAME":
            if query["destination"] in self.files or self.server.stalls(name):
                return 200, {"boolean": False}, {}
            self.files[query["destination"]] = self.files.pop(name)
        elif operation == "DELETE":
            for one in [name, *self.below(f"{name}/", None)[0]]:
                self.files.pop(one, None)
        elif operation != "MKDIRS" and not (name in self.files or names or folders):
            return 404, {"RemoteException": {"exception": "FileNotFoundException", "message": name}}, {}
        elif operation == "GETFILESTATUS":
            return 200, {"FileStatus": self.status(name)}, {}
        elif operation == "LISTSTATUS":
            return 200, {"FileStatuses": {"FileStatus": [self.status(one.rstrip("/")) for one in names + folders]}}, {}
        elif operation == "OPEN":
            return 200, self.files[name][int(query["offset"]) :][: int(query["length"])], {}
        return 200, {"boolean": True}, {}

    def status(self, name):
        kind = "FILE" if name in self.files else "DIRECTORY"
        return {"type": kind, "length": len(self.files.get(name, b"")), "pathSuffix": name.rpartition("/")[2]}


@contextmanager
def running(service, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), service) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.blocks, server.pending, server.lock = {}, {}, {}, threading.Lock()
        server.stalls = lambda source: False  # whether moving this file never succeeds
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
