"""`nndriver devices`."""

from nndriver.backend.discovery import survey
from nndriver.cli import common


def devices(as_json: common.AsJson = False) -> None:
    """List the backends that work here, and say how to get the others."""
    found = survey()
    available = [
        {"name": name, "device": b.device, "type": b.device_type.name, "default": b.automatic}
        for name, b in found.available.items()
    ]
    if as_json:
        missing = [{"name": name, "reason": reason} for name, reason in found.missing.items()]
        common.print_json({"available": available, "missing": missing})
        return
    common.print_table(
        ("backend", "device", "type", "used"),
        (
            (name, b.device, b.device_type.name, "by default" if b.automatic else f"with -c {name}")
            for name, b in found.available.items()
        ),
    )
    for reason in found.missing.values():
        print(common.printable(reason))
