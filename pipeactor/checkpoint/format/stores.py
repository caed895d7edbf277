"""Paths in an object store, on the store's fsspec client.

Orbax's `epath` would change to TensorFlow's client wherever that is installed, which reports a
missing folder in another way and has no s3://.
"""

from __future__ import annotations

import posixpath
from dataclasses import dataclass
from typing import IO, Any

# A zonal bucket would leave each object open for appends.
_OPTIONS = {"gs": {"finalize_on_close": True}}


@dataclass(frozen=True, order=True)
class StorePath:
    """As much of `pathlib.Path` as checkpoints need. `key` begins with the bucket."""

    scheme: str
    key: str

    @property
    def client(self) -> Any:
        import fsspec  # only a program that uses an object store need wait for it

        return fsspec.filesystem(self.scheme, **_OPTIONS.get(self.scheme, {}))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> StorePath:
        return StorePath(self.scheme, posixpath.dirname(self.key))

    def __truediv__(self, name: str) -> StorePath:
        return StorePath(self.scheme, f"{self.key}/{name}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def open(self, mode: str) -> IO[bytes]:
        return self.client.open(self.key, mode)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        with self.open("wb") as file:
            file.write(data)

    def stat(self) -> dict[str, Any]:
        return self.client.info(self.key)

    def iterdir(self) -> list[StorePath]:
        # A store lists a folder in itself, if someone has made an empty object of its name.
        keys = {key.rstrip("/") for key in self.client.ls(self.key, detail=False)}
        return [StorePath(self.scheme, key) for key in keys - {self.key}]

    def is_dir(self) -> bool:
        return self.stat()["type"] == "directory"

    def below(self, kind: str) -> list[str]:
        """The relative path of each "file" or "directory" at any depth, from one listing."""
        found = self.client.find(self.key, withdirs=kind != "file", detail=True)
        keys = (key for key, about in found.items() if about["type"] == kind)
        prefix = f"{self.key}/"
        return [k.removeprefix(prefix) for k in keys if k.startswith(prefix) and k[-1] != "/"]

    def replace(self, target: StorePath) -> None:
        self.client.mv(self.key, target.key)

    def unlink(self) -> None:
        self.client.rm_file(self.key)

    def rmdir(self) -> None:
        """Only a bucket with a hierarchical namespace has folders. The bucket itself stays."""
        if "/" in self.key:
            self.client.rm(self.key, recursive=False)  # gcsfs's `rmdir` ignores folders
