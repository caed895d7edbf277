"""A checkpoint's arrays, read without pipeactor, by the names that format 4 gives them."""

import json
import re

import tensorstore


def folders(folder):
    manifest = json.loads((folder / "pipeactor.json").read_text())
    arrays = folder / manifest["generation"] / "arrays"
    leaves = manifest["parts"]["arrays"]["leaves"]
    return {name: arrays / leaf["folder"] for name, leaf in leaves.items() if "folder" in leaf}


def read_with_tensorstore(folder):
    def read(path):
        return tensorstore.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result().read()

    return {name: read(path).result() for name, path in folders(folder).items()}


def read_with_orbax(folder):
    """Of format 1."""
    import orbax.checkpoint as ocp

    revision = folder / json.loads((folder / "pipeactor.json").read_text())["generation"]
    return {
        re.sub("^(params|state)", rf"\1[{part.name.removeprefix('layer-')}]", name): array
        for part in revision.iterdir()
        for name, array in ocp.PyTreeCheckpointer().restore(part).items()
    }
