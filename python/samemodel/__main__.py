"""The `samemodel` command."""

import signal
import sys

from . import _extras, _native


def main() -> int:
    # Python's handler would only note a Ctrl-C for when the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _extras.offer_onnx_runtime()
    return _native.main(["samemodel", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
