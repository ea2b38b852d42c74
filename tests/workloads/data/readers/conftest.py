import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from workloads.data.readers import download


class FileRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path)
        self.send_response(404 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write(content or b"")


class DatasetServer(HTTPServer):
    """A loopback HTTP server. `files` maps each URL path to its content, or to None for a 404."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), FileRequestHandler)
        self.files = {}

    def add_dataset(self, kind, files, system_directory=None):
        """Serve `files`, and register them as the download of the dataset `kind`."""
        self.files |= {f"/{kind}/{name}": content for name, content in files.items()}
        checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        base_url = f"http://127.0.0.1:{self.server_port}/{kind}/"
        download.DOWNLOAD_SPECS[kind] = download.DownloadSpec(base_url, checksums, system_directory)


@pytest.fixture(autouse=True)
def isolated_downloads(monkeypatch, tmp_path):
    """Remove the public download URLs, and use an empty cache."""
    monkeypatch.setattr(download, "DOWNLOAD_SPECS", {})
    monkeypatch.setenv("DES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def dataset_server():
    with DatasetServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
