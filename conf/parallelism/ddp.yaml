# Every rank holds the whole model.
engine: torch
zero: 0
