"""An object store in memory, which fsspec reaches as az://. No cloud client is involved.

Like the real ones it has no folders and no rename, an object appears whole when it is closed, and
its client remembers listings until it is told to forget them. With a hierarchical namespace,
it keeps the folders of an object after that is deleted.
"""

import contextlib
import io
from pathlib import PurePosixPath

import fsspec


class Store(fsspec.AbstractFileSystem):
    protocol = "az"
    objects: dict[str, bytes]
    before_change = None
    """Called with the name of each object that is about to be written or deleted."""
    unreachable = False
    folders: set[str] | None = None
    """None unless the namespace is hierarchical."""
    deletes_folders = True

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        if Store.unreachable:
            raise RuntimeError("503 Service Unavailable")
        if (entries := self.dircache.get(path)) is None:
            found = {}
            for name, data in dict(Store.objects).items():
                if name == path or name.startswith(f"{path}/"):
                    child = "/".join(name.split("/")[: path.count("/") + 2])
                    kind = "file" if child == name else "directory"
                    found[child] = {"name": child, "type": kind, "size": len(data)}
            for name in list(Store.folders or ()):
                if name.rpartition("/")[0] == path:
                    found[name] = {"name": name, "type": "directory", "size": 0}
            entries = self.dircache[path] = list(found.values())
        if not entries and path not in (Store.folders or ()):
            raise FileNotFoundError(path)
        return entries if detail else [entry["name"] for entry in entries]

    def invalidate_cache(self, path=None):
        self.dircache = {}

    def _open(self, path, mode="rb", **_):
        if mode == "wb":
            return _Upload(path)
        self.info(path)
        return io.BytesIO(Store.objects[path])

    def cp_file(self, source, target, **_):
        _change(self._strip_protocol(target), self._strip_protocol(source))

    def _rm(self, path):
        if (path := self._strip_protocol(path)) not in (Store.folders or ()):
            _change(path, None)
        elif not Store.deletes_folders:
            raise PermissionError(path)
        else:
            assert not any(name.startswith(f"{path}/") for name in [*Store.objects, *Store.folders])
            Store.folders.remove(path)


class _Upload(io.BytesIO):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def __exit__(self, *_):
        _change(self.name, self.getvalue())


def _change(name, new):
    """`new` is the data, the name of an object to copy, or None to delete."""
    if before := Store.before_change:
        before(name)
    try:
        if new is None:
            del Store.objects[name]
        else:
            Store.objects[name] = Store.objects[new] if isinstance(new, str) else new
    except KeyError:
        raise FileNotFoundError(name) from None
    if Store.folders is not None:
        Store.folders.update(map(str, PurePosixPath(name).parents[:-1]))


@contextlib.contextmanager
def empty():
    fsspec.register_implementation("az", Store, clobber=True)
    Store.objects = {}
    try:
        yield Store
    finally:
        Store.before_change, Store.unreachable = None, False
        Store.folders, Store.deletes_folders = None, True
