"""The command for the disk cache."""

from argparse import Namespace
from contextlib import suppress

from hipgraph.cli.files import reported
from hipgraph.cli.terminal import say
from hipgraph.plugin.cache import cache_folder, entries


def cache(args: Namespace) -> None:
    """Show or empty the disk cache of kernels and tunings."""
    sizes = []
    with reported("use", str(cache_folder())):
        for entry in entries():
            with suppress(FileNotFoundError):  # another process has dropped it
                sizes.append(entry.stat().st_size)
                if args.action == "clear":
                    entry.unlink()
    verb = "removed" if args.action == "clear" else "holds"
    say(f"{cache_folder()}: {verb} {len(sizes):,} entries, {sum(sizes) / 2**20:.1f} MiB")
