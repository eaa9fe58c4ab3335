"""Finds the model that a user names."""

import os

from infini.loaders.files import ModelFiles
from infini.loaders.gguf import GgufFile


def open_model(source: str) -> ModelFiles | GgufFile:
    path = os.path.expanduser(source)
    if os.path.exists(path) and not os.path.isdir(path):
        return GgufFile(path)
    return ModelFiles(source)
