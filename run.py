"""The `partita` command, from a checkout."""

from framework.cli import main

if __name__ == "__main__":
    main()
