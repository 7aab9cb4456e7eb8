"""Images made by hand, as archives and behind a stand-in for a registry."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.fixtures.sandboxes import TOOLS

MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def archive(entries):
    """Bytes make a file, and text a link."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in entries.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, content
            else:
                entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content) if entry.size else None)
    return buffer


def shell_layer():
    """A shell, with no tar."""
    links = {f"bin/{name}": "/bin/busybox" for name in ("sh", "cat", "head", "mkdir", "chown", "chmod", "rm")}
    return {"bin/busybox": (TOOLS / "tiny/bin/busybox").read_bytes(), **links, "unique": uuid.uuid4().bytes}


def oci_image(layers, settings):
    def add(data, kind):
        blobs[digest(data)] = data
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    def digest(data):
        return f"sha256:{hashlib.sha256(data).hexdigest()}"

    blobs, tars = {}, [layer if isinstance(layer, bytes) else archive(layer).getvalue() for layer in layers]
    config = {"os": "linux", "architecture": "arm64" if platform.machine() == "aarch64" else "amd64"}
    config |= {"config": settings, "rootfs": {"type": "layers", "diff_ids": list(map(digest, tars))}}
    manifest = {
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": add(json.dumps(config).encode(), "application/vnd.oci.image.config.v1+json"),
        "layers": [add(gzip.compress(tar, 1, mtime=0), "application/vnd.oci.image.layer.v1.tar+gzip") for tar in tars],
    }
    return add(json.dumps(manifest).encode(), MANIFEST), blobs


def write_oci_archive(path, layers, settings):
    manifest, blobs = oci_image(layers, settings)
    entries = {f"blobs/{digest.replace(':', '/')}": data for digest, data in blobs.items()}
    path.write_bytes(archive({"index.json": json.dumps({"manifests": [manifest]}).encode(), **entries}).getvalue())


@contextmanager
def registry(listener):
    """Serves one image, `tiny`, on the unbound socket `listener`. Gives its address and the blobs asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            body = b"{}" if self.path == "/v2/" else None
            if self.path.startswith("/v2/tiny/"):
                body = blobs.get(manifest["digest"] if name == "latest" else name)
                asked.extend([name] if "/blobs/" in self.path else [])
            self.send_response(200 if body else 404)
            self.send_header("Content-Type", MANIFEST if body else "application/json")
            body = body or b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}'
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def handle(self):
            # Clients try TLS first, and wait for an answer that would never come.
            if self.rfile.peek(1)[:1] == b"\x16":
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    (manifest, blobs), asked = oci_image([shell_layer()], {"Env": ["PATH=/bin", "ORIGIN=registry"]}), []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}", asked
        finally:
            server.shutdown()
