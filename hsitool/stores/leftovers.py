"""The hidden files of unfinished outputs, seen from outside their jobs. `drafts.py` has the layout."""

import fcntl
import json
import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

from hsitool.stores import drafts

IDLE_S = 24 * 3600


def output_of(path: Path) -> Path | None:
    """The output whose workroom or draft this is, if it is one."""
    if path.is_symlink() or not (found := re.fullmatch(r"\.(.+)\.partial(-[0-9a-f]{16})?", path.name)):
        return None
    if not found[2]:
        with suppress(FileNotFoundError, PermissionError):
            if not path.is_dir() or not all(re.match("lock$|draft-|saved-", p.name) for p in path.iterdir()):
                return None
    return path.with_name(found[1])


def is_being_made(place: Path) -> bool:
    """Where no lock can tell, as of another machine's job, it counts as alive until it has been idle for a day."""
    room, host = drafts.workroom(place), drafts.this_host()
    try:
        with (room / "lock").open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError:
        host = "none"
    if not (unsure := [draft for draft in drafts.drafts_in(room) if not draft.ticket.startswith(host)]):
        return False
    try:
        touched = (
            path for top in (room, *(d.path for d in unsure if d.path.exists())) for path in (top, *top.rglob("*"))
        )
        return any(time.time() - path.lstat().st_mtime < IDLE_S for path in touched)
    except FileNotFoundError:
        return True


def inputs_of(place: Path) -> list[Path] | None:
    """What the jobs that are making an output read. None if one has not said."""
    room = drafts.workroom(place)
    try:
        said = [json.loads((folder / "inputs").read_bytes()) for folder in room.glob("draft-*")]
    except (OSError, ValueError):
        return None
    return [Path(path) for paths in said for path in paths] if said else None


def has_saved_work(path: Path) -> bool:
    return any(path.glob("saved-*/*"))


def set_aside(store: Path) -> Path:
    """Make a store a draft with no ticket, which nothing delivers. This needs no free space."""
    return store.rename(drafts.Draft(drafts.workroom(store), secrets.token_hex(8)).path)


def clear(place: Path) -> None:
    """Remove an output's workroom and its drafts, unless it is being made."""
    room = drafts.workroom(place)
    if not is_being_made(place):
        drafts.clear_unless_busy(place)
    if room.exists() and not is_being_made(place):  # there are no locks, or no space for one
        drafts.clear(room)
        (room / "lock").unlink(missing_ok=True)
        room.rmdir()
