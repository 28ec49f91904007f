"""`nndriver devices`."""

from nndriver.cli import common
from nndriver.errors import DriverError
from nndriver.libraries import delegate_path, nnapi_path


def devices(as_json: common.AsJson = False) -> None:
    """List the backends and C libraries that work here, and say how to get the others."""
    from nndriver.backend.discovery import survey

    found = survey()
    available = [
        {"name": name, "device": b.device, "type": b.device_type.name, "default": b.automatic}
        for name, b in found.available.items()
    ]
    libraries = _libraries()
    if as_json:
        missing = [{"name": name, "reason": reason} for name, reason in found.missing.items()]
        common.print_json({"available": available, "missing": missing, "libraries": libraries})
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
    for each in libraries:
        print(common.printable(f"{each['name']}: {each['path'] or each['reason']}"))


def _libraries() -> list[dict[str, str | None]]:
    found: list[dict[str, str | None]] = []
    for name, find in (("delegate", delegate_path), ("nnapi", nnapi_path)):
        try:
            found.append({"name": name, "path": find(), "reason": None})
        except DriverError as error:
            found.append({"name": name, "path": None, "reason": error.message})
    return found
