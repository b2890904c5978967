"""Makes `python -m dxvec` the same as `dxvec`."""

from dxvec.cli import main

if __name__ == "__main__":
    main()
