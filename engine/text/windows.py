"""Overlapping windows over a sequence that is longer than a model takes."""


def windows(length: int, size: int, overlap: int) -> list[slice]:
    """Slices of `size` items that cover `length`. Any run of up to `overlap` items lies whole in one of them.

    The last one ends at the end, so it is full too.

        length 10, size 4, overlap 1:  0123
                                          3456
                                             6789
    """
    last = max(length - size, 0)
    return [slice(start, start + size) for start in (*range(0, last, size - overlap), last)]
