"""A server for language models, with OpenAI's HTTP API. It needs the extra `pipeactor[serve]`.

Each export is imported on first use, since the stages import the decoder and need no web server.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LanguageModel", "Server", "load", "serve"]

_MODULES = {
    "LanguageModel": "language_model",
    "Server": "http.server",
    "load": "decoder.folder",
    "serve": "http.server",
}

if TYPE_CHECKING:
    from pipeactor.serving.decoder.folder import load
    from pipeactor.serving.http.server import Server, serve
    from pipeactor.serving.language_model import LanguageModel
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
