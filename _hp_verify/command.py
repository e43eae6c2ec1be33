"""``hp-verify``. No command runs on a package that is partly another's: its verdict would be on neither."""

import sys

from .clash import obstacle


def main() -> None:
    if cause := obstacle():
        print(f"hp-verify: error: {cause}", file=sys.stderr)
        sys.exit(2)
    try:
        from hyper_parallel.verify.commands import cli
    except ImportError as error:
        print(f"hp-verify: error: this environment is unusable: {error}", file=sys.stderr)
        sys.exit(2)
    cli.main()
