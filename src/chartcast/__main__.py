"""Entry point of the `chartcast` command. Process-wide settings are made here, never on import of the library."""

import gc
import os
import sys


def run() -> None:
    """Configure the process and run the command in `sys.argv`."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle BLAS threads busy-wait as soon as NumPy is imported
    gc.set_threshold(50_000)  # imports allocate many objects and no garbage

    from chartcast.cli import main

    try:
        main()
    finally:
        # Freezing avoids a full collection at shutdown. Triton, which PyTorch's optimizers import where it is
        # installed, would report every frozen object of its own as a leak.
        if "triton" not in sys.modules:
            gc.freeze()


if __name__ == "__main__":
    run()
