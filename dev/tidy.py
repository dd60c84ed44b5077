"""Run clang-tidy on the given C++ files, for scripts/lint.sh.

Nearly all of clang-tidy's time goes into library headers, so the sources that one folder gives one target are checked
as a single unit. Kernels are checked as the simulator compiles them. A unit that passed is not checked again until
its flags or one of the project's files in it change.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
UNITS = BUILD / "tidy"
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy-14"
FLAGS_WITH_A_VALUE = ("-isystem", "-include")
FLAG_PREFIXES = ("-I", "-D", "-m")
# One instruction set is enough to read Highway's kernels, and with one its sources do not include themselves.
COMMON_FLAGS = ("-std=c++20", "-Wall", "-Wextra", "-Wno-missing-field-initializers", "-DHWY_COMPILE_ONLY_STATIC")
# libstdc++ 12 sorts with a function of its own that it has deprecated, and clang blames the caller.
LIBRARY_FLAGS = ("-Wno-deprecated-declarations",)


@dataclass
class Unit:
    name: str
    sources: list[Path] = field(default_factory=list)
    flags: dict[tuple[str, ...], None] = field(default_factory=dict)  # an ordered set

    def arguments(self) -> list[str]:
        return [*COMMON_FLAGS, *LIBRARY_FLAGS, *(word for flag in self.flags for word in flag)]

    def files(self) -> set[Path]:
        forced = [Path(flag[1]) for flag in self.flags if flag[0] == "-include"]
        return with_includes([*self.sources, *(ROOT / path for path in forced)])


def with_includes(files: Iterable[Path]) -> set[Path]:
    """The files, and all of the project's that they include."""
    found: set[Path] = set()
    pending = list(files)
    while pending:
        path = pending.pop().resolve()
        if path not in found and path.is_file():
            found.add(path)
            for name in re.findall(r'^\s*#\s*include "(.+?)"', path.read_text(), re.MULTILINE):
                pending += [ROOT / name, path.parent / name]
    return found


def parsing_flags(words: list[str]) -> Iterator[tuple[str, ...]]:
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word in FLAGS_WITH_A_VALUE:
            yield word, following
        elif word.startswith(FLAG_PREFIXES):
            yield (word,)


def read_units() -> list[Unit]:
    units: dict[str, Unit] = {}
    seen: set[Path] = set()
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        source, words = Path(entry["file"]).resolve(), shlex.split(entry["command"])
        if source in seen or Path(words[0]).name == "nvcc":
            continue
        seen.add(source)
        target = next(part for part in Path(words[words.index("-o") + 1]).parts if part.endswith(".dir"))
        name = "-".join([*source.parent.relative_to(ROOT).parts, target.removesuffix(".dir")])
        unit = units.setdefault(name, Unit(name))
        unit.sources.append(source)
        unit.flags.update(dict.fromkeys(parsing_flags(words)))
    return list(units.values())


def passes(unit: Unit) -> bool:
    digest = hashlib.sha256(repr([CLANG_TIDY, *unit.arguments()]).encode())
    for path in sorted({*unit.files(), ROOT / ".clang-tidy"}):
        digest.update(path.read_bytes())
    stamp = UNITS / f"{unit.name}.passed"
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return True

    merged = UNITS / f"{unit.name}.cpp"
    merged.write_text("".join(f'#include "{source}"\n' for source in unit.sources))
    options = ["--quiet", f"--config-file={ROOT}/.clang-tidy", f"--header-filter=^{re.escape(str(ROOT))}/"]
    command = [CLANG_TIDY, *options, str(merged), "--", *unit.arguments()]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == 0:
        stamp.write_text(digest.hexdigest())
    else:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def main() -> int:
    UNITS.mkdir(exist_ok=True)
    wanted = {Path(name).resolve() for name in sys.argv[1:]}
    units = read_units()
    chosen = [unit for unit in units if wanted.intersection(unit.sources)]
    # A header is checked through any one unit that includes it.
    unchecked = wanted.difference(*(unit.files() for unit in chosen))
    for unit in units:
        if unchecked & unit.files():
            chosen.append(unit)
            unchecked -= unit.files()
    for path in sorted(unchecked):
        print(f"{path.relative_to(ROOT)}: not checked by clang-tidy, as this build does not use it")

    chosen.sort(key=lambda unit: -len(unit.sources))  # so that the last to finish are short
    with ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", len(os.sched_getaffinity(0))))) as pool:
        results = list(pool.map(passes, chosen))
    print(f"clang-tidy: {sum(results)} of {len(results)} units passed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
