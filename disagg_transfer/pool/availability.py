"""How much more memory this process may take. The kernel answers too much with a kill, not with an error."""

from pathlib import Path


def available_bytes(root: Path = Path("/")) -> int:
    """The least that the host, or any of this process's version 2 control groups, has left."""
    left = [_figures(root / "proc/meminfo")["MemAvailable:"] << 10]
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        own = Path(line.removeprefix("0::/"))
        for group in (own, *own.parents) if line.startswith("0::/") else ():
            folder = root / "sys/fs/cgroup" / group
            if (folder / "memory.max").exists() and (limit := (folder / "memory.max").read_text()) != "max\n":
                figures, used = _figures(folder / "memory.stat"), int((folder / "memory.current").read_text())
                left.append(int(limit) - used + figures["active_file"] + figures["inactive_file"])
    return max(min(left), 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
