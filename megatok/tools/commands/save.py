"""`megatok save`."""

import argparse
import logging
from dataclasses import asdict

from megatok.builders.build import build_tokenizer, published_source
from megatok.builders.config import TokenizerConfig
from megatok.builders.flags import add_tokenizer_args
from megatok.builders.huggingface import differences_from_file
from megatok.errors import ExportError
from megatok.io.files import existing_path, output_path
from megatok.tokenizer.formats import saved_folder, stock_check
from megatok.tokenizer.formats.stock_check import Comparison, Difference
from megatok.tools.flags.help import introduce
from megatok.tools.terminal import add_json_flag, print_fields, print_json

logger = logging.getLogger("megatok")

_EXAMPLES = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    introduce(
        parser,
        "--output DIR --tokenizer-type TYPE",
        "--output my-tokenizer --tokenizer-type HuggingFaceTokenizer --tokenizer-model gpt2",
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="where to save")
    add_json_flag(parser)
    add_tokenizer_args(parser)


def run(args: argparse.Namespace) -> None:
    tokenizer = build_tokenizer(args)
    source = published_source(TokenizerConfig.of(args))
    published = differences_from_file(source) if source else []
    folder = output_path(args.output)
    is_replacing = any(
        existing_path(folder / name) for name in (saved_folder.INDEX, "tokenizer_config.json")
    )
    tokenizer.save_pretrained(folder)
    if is_replacing:
        logger.warning("Replaced the tokenizer that was in %s.", folder)

    served, comparison, reason = tokenizer.for_transformers(), None, None
    try:
        tokenizer.autotokenizer_files()  # for its error, which says more than transformers' would
        comparison = stock_check.compare(served, folder, served.apply_chat_template)
    except ExportError as error:
        reason = str(error)

    facts = {
        "folder": str(folder),
        "tokenizer_type": tokenizer.context.tokenizer_type,
        "fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
    }
    if args.json:
        found = asdict(comparison) if comparison else {"reason": reason}
        stock = {"loads": comparison is not None, **found}
        differences = list(map(asdict, published))
        print_json(
            {**facts, "autotokenizer": stock, "published_file": {"differences": differences}}
        )
    else:
        refusal = [("AutoTokenizer", f"does not load it. {reason}")]
        findings = _findings(comparison) if comparison else refusal
        print_fields([*facts.items(), *findings, *_published_findings(published)])


def _findings(comparison: Comparison) -> list[tuple[str, str]]:
    loads = "loads it with trust_remote_code=True" if comparison.needs_remote_code else "loads it"
    differences, probes = comparison.differences, comparison.probes
    if differences:
        verdict = f"{loads}, but gives other ids for {len(differences)} of {probes} probe texts"
    else:
        verdict = f"{loads}, and gives the same ids for all {probes} probe texts"
    return [
        ("AutoTokenizer", verdict),
        *_examples(differences),
        *(
            ("decodes", f"{each.text!r:.60} as {each.stock_text!r:.60}")
            for each in comparison.decoded_otherwise[:_EXAMPLES]
        ),
        *(("note", note) for note in comparison.notes),
    ]


def _published_findings(differences: list[Difference]) -> list[tuple[str, str]]:
    verdict = (
        f"gives other ids than transformers' class for {len(differences)} probe texts. The folder "
        "has those of the class. For the file's, pass --tokenizer-hf-rules file"
    )
    return [("published file", verdict), *_examples(differences)] if differences else []


def _examples(differences: list[Difference]) -> list[tuple[str, str]]:
    return [("differs on", f"{each.text!r:.80}") for each in differences[:_EXAMPLES]]
