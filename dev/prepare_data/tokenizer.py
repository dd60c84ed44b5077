"""The model's own tokenizer."""

import json
from typing import Any

import xxhash
from transformers import AutoTokenizer

from .hub import has_vocabulary, tokenizer_folder
from .messages import InputError, first_line


def fingerprint(tokenizer_json: str) -> str:
    """Of what each id means. llmc/data/tokenizer_json.cpp computes the same; shards hold it, so it can never change."""
    root = json.loads(tokenizer_json)
    vocabulary = root["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram: [token, score]
        spellings = {index: entry[0] for index, entry in enumerate(vocabulary)}
    else:
        spellings = {index: token for token, index in sorted(vocabulary.items())}
    spellings.update({added["id"]: added["content"] for added in root.get("added_tokens") or []})
    joined = "".join(spellings.get(index, "") + "\0" for index in range(max(spellings) + 1))
    return str(xxhash.xxh64_hexdigest(joined.encode()))


class Tokenizer:
    def __init__(self, model: str) -> None:
        self.name = model
        self._folder = tokenizer_folder(model)
        saved = self._folder / "tokenizer.json"
        if not has_vocabulary(self._folder):
            raise InputError(f"{model} has no tokenizer.json. Copy the model's tokenizer files there.")
        try:
            self.loaded: Any = AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False)
            self._backend = self.loaded.backend_tokenizer
            self.fingerprint = fingerprint(saved.read_text("utf-8-sig") if saved.exists() else self._backend.to_str())
        except Exception as error:  # tokenizers raises bare Exceptions
            raise InputError(f"cannot load the tokenizer of {model}: {first_line(error)}. Copy it again.") from error
        self._backend.no_truncation()
        self._backend.no_padding()
        self.size: int = max(self._backend.get_vocab().values()) + 1
        self.added: dict[int, str] = {
            index: token.content for index, token in self._backend.get_added_tokens_decoder().items()
        }
        self.stop_ids = self._find_stop_ids()
        if self.loaded.eos_token is None and self.stop_ids:  # templates need it too
            self.loaded.eos_token = self._backend.id_to_token(self.stop_ids[0])
        self.end: list[int] = [] if self.loaded.eos_token is None else [self.loaded.eos_token_id]  # what ends a text
        probe = self._backend.encode("a")
        self.beginning: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]  # and what starts one

    def _find_stop_ids(self) -> list[int]:
        """The tokens that transformers' generate() stops at."""
        for name in ("generation_config.json", "config.json"):
            try:
                ids = json.loads((self._folder / name).read_bytes())["eos_token_id"]
            except (OSError, ValueError, KeyError):
                continue
            if ids is not None:
                return [index for index in (ids if isinstance(ids, list) else [ids]) if 0 <= index < self.size]
        return []

    def encode(self, text: str) -> list[int]:
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))
