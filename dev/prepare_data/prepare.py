"""One run of the tool, from its options to its report."""

import argparse
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from pathlib import Path

from . import hellaswag
from .chat import load_template
from .encoder import Document, Empty, Encoder, Kind, Result, encode_all
from .hub import download_weights
from .inputs import find_inputs, read_inputs
from .items import Broken
from .messages import InputError, say, warn
from .records import RecordParser
from .shards import SplitWriter, ValidationSplit, staged
from .tokenizer import Tokenizer

SHOWN_EXAMPLES = 3
SHOWN_TEXT_TOKENS = 200


def _usable(results: Iterable[Result], encoder: Encoder, skip_broken: bool) -> Iterator[Document]:
    """Stops at a broken record, or says how many were left out."""
    broken = empty = 0
    first_empty = ""
    template_checked = not encoder.has_template()
    for result in results:
        if isinstance(result, Broken):
            if not skip_broken:
                raise InputError(f"{result.where}: {result.problem}. Mend it, or leave it out with --skip-broken.")
            broken += 1
            if broken <= SHOWN_EXAMPLES:
                warn(f"{result.where}: {result.problem}.")
        elif isinstance(result, Empty):
            empty += 1
            first_empty = first_empty or result.where
        else:
            if result.kind is Kind.CHATS and not template_checked:
                encoder.template().warn_if_endless()
                template_checked = True
            yield result
    if broken:
        warn(f"broken records left out: {broken:,}.")
    if empty:
        warn(f"records left out for having no text, no question or no answer: {empty:,}, the first at {first_empty}.")


def _show(documents: Iterable[Document], tokenizer: Tokenizer) -> None:
    opening, close = ("\033[1;32m[[", "]]\033[0m") if sys.stdout.isatty() else ("[[", "]]")
    for number, document in enumerate(documents, 1):
        tokens = document.tokens.tolist()
        if document.mask is None:
            print(f"--- example {number}: {len(tokens):,} tokens, all targets")
            print(tokenizer.decode(tokens[:SHOWN_TEXT_TOKENS]) + (" ..." if len(tokens) > SHOWN_TEXT_TOKENS else ""))
            continue
        print(f"--- example {number}: {len(tokens):,} tokens, {document.mask.sum():,} targets, marked [[like this]]")
        shown, end = "", 0
        for is_target, run in groupby(document.mask.tolist()):
            # From the start each time: a token's text may depend on those before it.
            end += len(list(run))
            text = tokenizer.decode(tokens[:end])
            print(opening + text[len(shown) :] + close if is_target else text[len(shown) :], end="")
            shown = text
        print(flush=True)


def _write(
    documents: Iterable[Document], tokenizer: Tokenizer, template: str | None, options: argparse.Namespace, folder: Path
) -> list[str]:
    """Returns the options that train on what it wrote."""
    train = SplitWriter(folder, "train", tokenizer, template, options.shard_tokens)
    validation = SplitWriter(folder, "val", tokenizer, template, options.shard_tokens)
    split = ValidationSplit(options.val_fraction, options.val_tokens)
    for document in documents:
        (validation if split.holds_out(document) else train).add(document)
    train.close()
    validation.close()
    if not train.totals.tokens:
        if validation.totals.tokens:
            raise InputError("validation takes all the data. Lower --val-fraction or --val-tokens.")
        raise InputError(
            f"there is nothing to train on in {' '.join(options.files)}: no text, and no chat with an answer."
        )
    say(f"training: {train.totals}")
    if validation.totals.tokens:
        say(f"validation: {validation.totals}")
        return ["-i", str(options.out), "-j", str(options.out)]
    if options.val_fraction:
        warn(f"--val-fraction {options.val_fraction} of so little data is nothing: no validation shard was written.")
    return ["-i", str(options.out)]


def _prepare_hellaswag(options: argparse.Namespace) -> None:
    inputs = find_inputs(options.files, options.subset, hellaswag.ON_THE_HUB.split) or [hellaswag.ON_THE_HUB]
    tokenizer = Tokenizer(options.model)
    with staged(options.out) as folder:
        items = read_inputs(inputs, hellaswag.ExampleParser(), options.encoding)
        examples = hellaswag.write_hellaswag(items, tokenizer, folder / hellaswag.FILE_NAME)
    say(f"{examples:,} examples in {options.out / hellaswag.FILE_NAME}")


def _prepare_shards(options: argparse.Namespace) -> list[str]:
    inputs = find_inputs(options.files, options.subset, options.split)
    tokenizer = Tokenizer(options.model)
    if not tokenizer.end:
        warn(f"{options.model} names no end token, so texts get none. Copy its tokenizer_config.json there.")
    parser = RecordParser(options.text_field)
    template = load_template(options.chat_template) if options.chat_template else None
    encoder = Encoder(tokenizer, parser, template, Kind(options.format) if options.format else None)
    with closing(encode_all(encoder, read_inputs(inputs, parser, options.encoding), options.workers)) as results:
        documents = _usable(results, encoder, options.skip_broken)
        first = list(islice(documents, SHOWN_EXAMPLES if options.show else 0))
        _show(first, tokenizer)
        if not options.out:
            return []
        with staged(options.out) as folder:
            return _write(chain(first, documents), tokenizer, template, options, folder)


def prepare(options: argparse.Namespace) -> None:
    if options.hellaswag:
        _prepare_hellaswag(options)
        return
    data_options = _prepare_shards(options) if options.files else []
    # After the data, whose faults are then found before a long download.
    if not options.no_weights and (options.out or not options.show):
        download_weights(options.model)
    if data_options:
        say(f"next: {shlex.join(['train_llm', '-e', options.model, *data_options, '-o', 'RUN'])}")
