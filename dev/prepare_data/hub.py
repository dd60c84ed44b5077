"""A model's files, from a folder or the Hugging Face hub."""

import contextlib
import json
import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from .messages import InputError, first_line, say

# What transformers and llmc/checkpoint/formats/model_source.cpp read. Repositories hold other JSON too, such as
# training logs, that a mirror may leave out.
TOKENIZER_FILES = [
    "added_tokens.json",
    "chat_template.*",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tekken.json",
    "tokenizer*.json",
    "tokenizer.model*",
    "vocab.json",
]
# Not every *.safetensors: some repositories hold their weights twice.
WEIGHT_FILES = ["model.safetensors", "model.safetensors.index.json", "model-*.safetensors"]
PARALLEL_DOWNLOADS = 8


def has_vocabulary(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))


def _has_weights(folder: Path) -> bool:
    """All of them: an interrupted download leaves some shards."""
    if (folder / "model.safetensors").exists():
        return True
    try:
        shards = json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
        return all((folder / shard).exists() for shard in set(shards))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _record_as_main(snapshot: Path) -> None:
    """Where `train_llm -e` and transformers look. A download by commit leaves this out."""
    branch = snapshot.parents[1] / "refs" / "main"
    if branch.exists() and branch.read_text() == snapshot.name:
        return
    branch.parent.mkdir(exist_ok=True)
    draft = snapshot.parents[1] / f"main.{uuid.uuid4().hex}"
    draft.write_text(snapshot.name)
    draft.replace(branch)


def _fetch(name: str, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    """File by file. snapshot_download needs a tree listing, which some mirrors lack, and without one it passes off
    whatever part of the model is cached as the whole."""
    try:
        info = model_info(name)
    except Exception:  # the hub is out of reach, so the cache must do
        with contextlib.suppress(OSError):
            if suffices(cached := Path(snapshot_download(name, local_files_only=True, allow_patterns=patterns))):
                return cached
        raise
    files = [entry.rfilename for entry in info.siblings or []]
    wanted = [file for file in files if "/" not in file and any(fnmatchcase(file, pattern) for pattern in patterns)]
    if not wanted:
        raise FileNotFoundError("it has no tokenizer.json")
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
        paths = list(pool.map(lambda file: hf_hub_download(name, file, revision=info.sha), wanted))
    snapshot = Path(paths[0]).parent
    with contextlib.suppress(OSError):  # as huggingface_hub does, for a cache that cannot be written
        _record_as_main(snapshot)
    return snapshot


def _download(name: str, patterns: list[str], suffices: Callable[[Path], bool]) -> Path:
    try:
        return _fetch(name, patterns, suffices)
    except Exception as error:  # the library's, and those of its HTTP client
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None  # it alone names the file
        raise InputError(
            f"{name} is no folder here, is not whole in the local cache, and cannot be fetched from the Hugging Face "
            f"hub: {first_line(cause or error)}. Check the connection and the name (GPT-2 is openai-community/gpt2); "
            "a gated model needs HF_TOKEN."
        ) from error


def tokenizer_folder(model: str) -> Path:
    path = Path(model)
    if path.exists():
        return path if path.is_dir() else path.parent
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", model):
        raise InputError(f"{model} does not exist. Name a model's folder, or a model on the hub as OWNER/NAME.")
    return _download(model, TOKENIZER_FILES, has_vocabulary)


def download_weights(model: str) -> None:
    """Into the Hugging Face cache, where `train_llm -e` looks. A local model has nothing to fetch."""
    if Path(model).exists():
        return
    say(f"fetching the weights of {model} (--no-weights leaves them out)")
    if not any(_download(model, TOKENIZER_FILES + WEIGHT_FILES, _has_weights).glob("model*.safetensors")):
        raise InputError(f"{model} has no weights in safetensors files. Convert it, or choose another copy.")
