"""The layouts in which parity is tested. "C2xU2" is CFG 2 x Ulysses 2; R is Ring, and D is data parallelism."""

import pytest

LAYOUTS = ["U2", "U3", "R2", "R3", "U2xR2", "C2", "C2xU2", "D2xU2"]
OVERLAPPED = {"U2", "R2", "U2xR2", "C2xU2"}  # The others are packed, unless a test says which it needs.


def some_of(layouts, usual, *more):
    """Parameters for `layouts`, of which all but the usual ones run only with --exhaustive."""
    assert {usual, *more} <= set(layouts)
    return [
        layout if layout in (usual, *more) else pytest.param(layout, marks=pytest.mark.exhaustive) for layout in layouts
    ]
