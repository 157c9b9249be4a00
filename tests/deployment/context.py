import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_build_context(folder):
    """What Docker would send to a build: .dockerignore excludes all, then lists exceptions."""
    folder.mkdir()
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    for name in [line[1:] for line in lines if line.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder
