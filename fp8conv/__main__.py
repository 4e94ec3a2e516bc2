"""`python -m fp8conv` is the `fp8conv` command."""

from fp8conv.cli.app import main

main()
