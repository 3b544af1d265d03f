"""`python -m emdsl`, the same as `emdsl`."""

from emdsl.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
