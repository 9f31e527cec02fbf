"""The `fata` command and `python -m fata`. But for `export`, both replace Python by the package's
executable."""

import os
import signal
import sys
from typing import NoReturn

from fata._export import export
from fata._library import announce_wheels, native_file


def main() -> NoReturn:
    if sys.argv[1:2] == ["export"]:
        sys.exit(export.main(sys.argv[2:]))
    announce_wheels()
    # Python ignores these, and an ignored signal stays so across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(native_file("fata"), ["fata", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"fata: {error}")


if __name__ == "__main__":
    main()
