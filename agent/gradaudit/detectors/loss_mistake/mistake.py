"""What is wrong with one operation of a loss."""

from typing import NamedTuple

KIND = "loss_mistake"


class Mistake(NamedTuple):
    summary: str
    why: str
    fix: str
    # It is one only if the operation's result is squared or made absolute, and then averaged.
    if_an_error: bool = False
