"""Hugging Face's client against a stand-in for the hub, on loopback."""

import contextlib
import hashlib
import http.server
import json
import re
import sys
import threading

import pytest
import safetensors.numpy

from tests import processes, tiny_text

pytestmark = pytest.mark.slow
COMMITS = {"main": "a" * 40, "old": "b" * 40}
LOAD = """import sys
from t5x_metrics import models
for name in sys.argv[1:]:
    try:
        params = models.load_variables(name)["params"]
        print("RESULT", models.load_config(name).max_distance, len(params))
    except ValueError as error:
        print("RESULT", error)
"""


@contextlib.contextmanager
def hub(files_by_commit):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            path = self.path.partition("?")[0]
            found = re.fullmatch(r"(?:/api/models)?/me/(\w+)(?:/(\w+)/(\w+)/?(.*))?", path)
            if not found:
                return self.reply(404)
            model, kind, revision, file = found.groups()
            commit = COMMITS.get(revision or "main", revision)
            if commit not in files_by_commit:
                return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
            files = files_by_commit[commit]
            if kind == "resolve" and model == "gated":
                return self.reply(401, **{"X-Error-Code": "GatedRepo"})
            if kind == "resolve" and file not in files:
                return self.reply(404, **{"X-Error-Code": "EntryNotFound"})
            digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
            if kind == "resolve":
                return self.reply(200, files[file], ETag=digests[file], **{"X-Repo-Commit": commit})
            listing = [
                {
                    "type": "file",
                    "path": name,
                    "rfilename": name,
                    "oid": digests[name],
                    "size": len(content),
                }
                for name, content in files.items()
            ]
            about = {"id": f"me/{model}", "sha": commit, "siblings": listing}
            return self.reply(200, json.dumps(listing if kind == "tree" else about).encode())

        def reply(self, status, content=b"", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            return content

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def sharded_files(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    shards = {name: f"{name.partition('.')[0]}.safetensors" for name in tensors}
    files = {
        shard: safetensors.numpy.save({k: x for k, x in tensors.items() if shards[k] == shard})
        for shard in shards.values()
    }
    files["model.safetensors.index.json"] = json.dumps({"weight_map": shards}).encode()
    return files | {name: (folder / name).read_bytes() for name in ("config.json", "spiece.model")}


def test_revisions_gates_and_a_sharded_model_offline(tmp_path):
    files = sharded_files(tiny_text.write_checkpoint(tmp_path / "model"))
    old = files | {"config.json": files["config.json"].replace(b": 128", b": 64")}

    def load(*names, **settings):
        own = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": f"{tmp_path}/hub"}
        quiet = {"HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "NO_PROXY": "127.0.0.1"}
        printed = processes.run([sys.executable, "-c", LOAD, *names], env=own | quiet | settings)
        return re.findall("RESULT (.*)", printed)

    with hub({COMMITS["main"]: files, COMMITS["old"]: old}) as address:
        latest, earlier, absent, gated = load("me/t5", "me/t5@old", "me/t5@new", "me/gated")
    assert (latest, earlier) == ("128 3", "64 3")
    assert "has no revision 'me/t5@new'" in absent
    assert "is a gated model" in gated
    assert "log in" in gated
    for unneeded in tmp_path.glob("hub/models--me--t5/snapshots/*/spiece.model"):
        unneeded.unlink()  # As in a cache that another program filled.
    assert load("me/t5", "me/t5@old", HF_HUB_OFFLINE="1") == ["128 3", "64 3"]
