"""What the compiler gave up to meet the memory limit, in words."""

from collections.abc import Mapping
from typing import Any

from shardir.report.formatting import fold, format_bytes, format_seconds


def budget_rows(savings: Mapping[str, Any] | None) -> list[tuple[str, str]]:
    """From the record that `fit-memory` leaves."""
    if savings is None:
        return []
    groups = fold(savings["tiles"].items(), lambda entry: entry[0], lambda entry: entry[1])
    tiles = ", ".join(f"{name or 'the model'} in {group[0][1]}" for name, group in groups)
    recomputed = ", ".join(f"{name} x {count}" for name, count in savings["recomputed"].items())
    added, saved = (format_seconds(max(savings[name], 0)) for name in ("added_seconds", "saved_seconds"))
    return [
        ("tiles", tiles or "none"),
        ("recomputed", recomputed or "nothing"),
        ("cost", f"{added} a step; without them the peak would be {format_bytes(savings['plain_bytes'])}"),
        ("with more memory", f"a limit of {format_bytes(savings['more_bytes'])} would save {saved} a step"),
    ]
