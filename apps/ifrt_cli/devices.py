"""`ifrt devices`."""

from typing import Any

import click

import ifrt_py as ifrt
from ifrt_cli.display import Progress, echo_json, echo_table, json_option
from ifrt_py.backend import device_label, registry


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List each backend's devices, or why it has none."""
    with Progress("trying each backend"):
        backends = [_try(name) for name in registry.names()]
    if as_json:
        echo_json(backends)
        return
    echo_table(
        (
            backend["name"],
            "available" if backend["available"] else "unavailable",
            backend["reason"]
            or ", ".join(f"{d['name']} ({d['kind']})" for d in backend["devices"]),
        )
        for backend in backends
    )


def _try(name: str) -> dict[str, Any]:
    try:
        with ifrt.get_client(name) as client:
            devices = [{"name": device_label(d), "kind": d.device_kind} for d in client.devices]
    except Exception as error:  # Whatever is wrong with one backend, the others are listed.
        reason = " ".join(str(error).split()) or type(error).__name__
        return {"name": name, "available": False, "reason": reason, "devices": []}
    return {"name": name, "available": True, "reason": None, "devices": devices}
