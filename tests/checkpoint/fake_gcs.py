"""A server with as much of Google Cloud Storage's JSON API as gcsfs needs, and a run against it.

Run it only in a network namespace that has nothing but loopback.
"""

import contextlib
import json
import os
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import pipeactor as pa
from tests.checkpoint import toy, toy_model
from tests.checkpoint.test_all_or_nothing import ONE, assert_at_step, tiny
from tests.support import assert_same_bits

FILES_OF_THE_USER = {"toy/notes.txt": b"mine", "toy/": b""}
OBJECTS, UPLOADS = dict(FILES_OF_THE_USER), {}


def describe(name, data):
    times = dict.fromkeys(["updated", "timeCreated"], "2026-01-01T00:00:00.000Z")
    return {"kind": "storage#object", "bucket": "b", "name": name, "size": str(len(data)), **times}


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = [unquote(part) for part in url.path.partition("/b/b/o")[2].split("/")[1:]]
        try:
            status, data, headers = self.act(path, dict(parse_qsl(url.query)), body)
        except KeyError:
            status, data, headers = 404, {"error": {"code": 404, "message": "Not Found"}}, {}
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(data)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def act(self, path, query, body):
        if "upload_id" in query:
            name = query["upload_id"]
            UPLOADS[name] += body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{len(UPLOADS[name]) - 1}"}
            data = OBJECTS[name] = UPLOADS.pop(name)
            return 200, describe(name, data), {}
        if query.get("uploadType") == "resumable":
            UPLOADS[name := json.loads(body)["name"]] = b""
            return 200, b"", {"Location": f"http://{self.headers['Host']}/?upload_id={name}"}
        if query.get("uploadType") == "multipart":
            _, about, data = body.removesuffix(b"\n--==0==--").split(b"--==0==\n", 2)
            name, data = json.loads(about.partition(b"\n\n")[2])["name"], data.partition(b"\n\n")[2]
            OBJECTS[name] = data
            return 200, describe(name, data), {}
        if not path:
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter")), {}
        if self.command == "DELETE":
            del OBJECTS[path[0]]
            return 204, b"", {}
        data = OBJECTS[path[0]]
        if "moveTo" in path:
            OBJECTS[path[-1]] = data
            del OBJECTS[path[0]]
            return 200, describe(path[-1], data), {}
        if query.get("alt") == "media":
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            return 200, data[int(first) : int(last or len(data)) + 1], {}
        return 200, describe(path[0], data), {}

    def listing(self, prefix, delimiter):
        items, prefixes = [], set()
        for name, data in sorted(dict(OBJECTS).items()):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and delimiter and slash:
                prefixes.add(f"{prefix}{head}/")
            elif name.startswith(prefix):
                items.append(describe(name, data))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client may not want all of an answer
            super().handle()

    def log_message(self, *_):
        pass


def serve():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["STORAGE_EMULATOR_HOST"] = f"http://127.0.0.1:{server.server_port}"
    os.environ["FSSPEC_GCS"] = json.dumps({"token": "anon"})
    os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # it would ask by gRPC


async def run():
    serve()
    await use("gs://b", lambda: list(OBJECTS))


async def use(bucket, keys):
    """`keys()` lists the bucket, which holds FILES_OF_THE_USER."""
    for module in (toy, toy_model):
        name = module.__name__.rpartition(".")[2]
        url = f"{bucket}/{name}"
        async with module.trainer(launcher=pa.Local()) as trainer:
            assert await trainer.restore(url, missing_ok=True) is None
            for number, step in enumerate([1, 2, 3, 3]):
                await toy.train(trainer, step)
                await trainer.save(url, number, keep=2, wait=number % 2 == 0)
                await trainer.saved()
                assert await trainer.restore(url) == number  # no rank has a stale listing
            expected = await trainer.params()
        async with module.trainer(stages=1) as trainer:
            assert await trainer.restore(url) == 3
            assert_same_bits(await trainer.params(), expected)
        found = {tuple(key.split("/")[1:3]) for key in keys() if key.startswith(f"{name}/step")}
        assert sorted(step for step, _ in found) == ["step-00000002"] * 2 + ["step-00000003"] * 2
    assert "toy/notes.txt" in keys()

    # Files that take several requests, and a recovery from a snapshot in the store.
    options = {"restarts": 1, "snapshot_dir": f"{bucket}/snapshots", "snapshot_every": 1}
    async with tiny(pa.Local(), size=3_000_000, **options) as trainer:
        for _ in range(3):
            await trainer.step(*ONE)
        assert any(key.startswith("snapshots/") for key in keys())
        os.kill(trainer.workers[1].pid, signal.SIGKILL)
        await trainer.step(*ONE)
        await assert_at_step(trainer, 4)
    assert not any(key.startswith("snapshots/") for key in keys())
