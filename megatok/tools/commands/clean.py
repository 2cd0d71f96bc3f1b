"""`megatok clean`."""

import argparse

from megatok.data.store.cleaning import clean
from megatok.io import storage
from megatok.io.urls import without_secrets
from megatok.tools.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        help="a dataset folder, or the folder of an --output-prefix; a path or a URL",
    )
    parser.add_argument("--dry-run", action="store_true", help="say what would be deleted")


def run(args: argparse.Namespace) -> None:
    verb, freed = "would delete" if args.dry_run else "deleted", 0
    for outcome in clean(storage.as_location(args.folder), dry_run=args.dry_run):
        shown = without_secrets(outcome.location)
        if outcome.kept_because:
            print(printable(f"kept {shown}: {outcome.kept_because}"))
        else:
            print(printable(f"{verb} {shown}"))
            freed += outcome.bytes
    print(f"{verb} {freed:,} bytes in all")
