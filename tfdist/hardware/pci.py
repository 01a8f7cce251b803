"""The PCI devices that Linux lists."""

from __future__ import annotations

from pathlib import Path


def devices_of(vendor: str, root: Path) -> list[Path]:
    folders = sorted(root.glob("sys/bus/pci/devices/*"))
    return [folder for folder in folders if attribute(folder, "vendor") == vendor]


def attribute(folder: Path, name: str) -> str:
    """Return a one-line file of /sys or /proc, or "" if it is missing or unreadable."""
    try:
        return (folder / name).read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""
