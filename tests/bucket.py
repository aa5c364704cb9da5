"""A Cloud Storage emulator on loopback, and processes whose clients can reach nothing else.

As a program, it runs the commands that its argument lists in JSON.
"""

import collections
import contextlib
import functools
import http.server
import importlib.abc
import importlib.machinery
import json
import socket
import sys
import threading
import time
import urllib.parse

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage

NAME = "bucket"
URL = f"gs://{NAME}"
PROGRAM = [sys.executable, "-m", "tests.bucket"]


class Bucket(Storage):
    """Notes when each object is written. `settings` is the environment for its clients."""

    def __init__(self):
        super().__init__(use_memory_fs=True)
        create_bucket(NAME, self)
        self.write_times = collections.defaultdict(list)
        self.settings = {}

    def create_file(self, bucket_name, file_name, *arguments):
        self.write_times[file_name].append(time.monotonic())
        super().create_file(bucket_name, file_name, *arguments)

    def _write_config_to_file(self):
        """It would serialise every object's description at each write."""

    def put(self, name, content):
        description = {"bucket": NAME, "name": name, "size": str(len(content)), "generation": "1"}
        description |= {"kind": "storage#object", "contentType": "application/octet-stream"}
        description |= {"crc32c": None, "md5Hash": None}
        self.create_file(NAME, name, content, description)

    def upload(self, folder, prefix):
        """With an empty object for each folder, as TensorFlow's client leaves them."""
        for path in [folder, *sorted(folder.rglob("*"))]:
            name = (prefix / path.relative_to(folder)).as_posix()
            if path.is_dir():
                self.put(f"{name}/", b"")
            else:
                self.put(name, path.read_bytes())

    def download(self, folder):
        for name in self.objects[NAME]:
            if not name.endswith("/"):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(self.get_file(NAME, name))


class _Handler(RequestHandler):
    """Adds what TensorStore needs and the emulator lacks: generations, and conditions on them."""

    def do_GET(self):
        if self._meets_conditions():
            super().do_GET()

    def do_POST(self):
        if self._meets_conditions():
            super().do_POST()

    def end_headers(self):
        self.send_header("x-goog-generation", self._generation())
        super().end_headers()

    def _query(self):
        return dict(urllib.parse.parse_qsl(urllib.parse.urlparse(self.path).query))

    def _generation(self):
        _, _, in_path = urllib.parse.urlparse(self.path).path.partition("/o/")
        name = self._query().get("name", urllib.parse.unquote(in_path))
        return self.storage.objects.get(NAME, {}).get(name, {}).get("generation", "0")

    def _meets_conditions(self):
        query, generation = self._query(), self._generation()
        if query.get("ifGenerationMatch", generation) != generation:
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(412)
            return False
        if generation != "0" and query.get("ifGenerationNotMatch") == generation:
            self.send_error(304)
            return False
        return True


class _Server(http.server.HTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients hang up on an empty body.
            super().handle_error(request, client_address)


@contextlib.contextmanager
def emulated():
    bucket = Bucket()
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, bucket)) as server:
        host = f"127.0.0.1:{server.server_port}"
        bucket.settings = {
            "no_proxy": "*",
            # gcsfs: no credentials, no probe of the machine, and no gRPC client for bucket layouts.
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            # TensorStore: a fixed token ends its search. Orbax asks nobody for the bucket's kind.
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_ROOT": host,
            "TENSORSTORE_GCS_BACKEND": "gcs",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield bucket
        finally:
            server.shutdown()


class _NoTensorFlow(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Its client cannot be held to loopback. It still looks installed, as it is for users."""

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self) if name == "tensorflow" else None

    def exec_module(self, module):
        raise AssertionError("Something imports TensorFlow.")


def _no_control_client(*arguments, **options):
    """The real one has no setting for an emulator. Orbax then takes the bucket for a plain one."""
    raise OSError("There is no Storage Control service here.")


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        assert arguments[0] == "127.0.0.1", arguments
    elif event == "socket.connect" and arguments[0].family != socket.AF_UNIX:
        assert arguments[1][0] == "127.0.0.1", arguments


def _run_commands(commands, flags):
    sys.meta_path.insert(0, _NoTensorFlow())
    sys.addaudithook(_refuse_other_hosts)
    import gin
    from google.cloud import storage_control_v2

    storage_control_v2.StorageControlClient = _no_control_client
    storage_control_v2.StorageControlAsyncClient = _no_control_client

    from t5x_metrics import cli

    for arguments in commands:
        gin.clear_config()
        gin.config._IMPORTS.clear()
        assert cli.main([*arguments, *flags]) == 0, arguments


if __name__ == "__main__":
    _run_commands(json.loads(sys.argv[1]), sys.argv[2:])
