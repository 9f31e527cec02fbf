"""`python -m fata` is the `fata` command."""

from fata._cli import main

if __name__ == "__main__":
    main()
