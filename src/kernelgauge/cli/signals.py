"""Lets a command clean up when it is told to stop."""

import signal


def stop_as_on_ctrl_c(*numbers: signal.Signals) -> None:
    """These signals then raise KeyboardInterrupt, which ends the command's own children too."""
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
