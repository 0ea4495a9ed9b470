"""`python -m sonnx_q` is `sonnx-q`."""

from sonnx_q.cli.app import main

if __name__ == "__main__":
    main()
