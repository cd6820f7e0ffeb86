"""Everything that only a GPU can tell, most valuable first: `python -m benchmarks.gpu_check`.

It runs from a checkout. jaxntp's dependencies must be installed, but not jaxntp. The comparisons with PyTorch also need
torch and transformers, and are skipped without them.

A call ends within 8 minutes, and the same call again goes on where it stopped. Each result is written to --out as it
comes, and each check's log is in the folder of the same name. A result counts only for the code, device and settings
that gave it. The exit status is 3 while checks remain; then it is 1 if any failed, and 0 if none did.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
UNFINISHED = 3
_LEAST_SHARE = 0.4
"""A check is started only if this share of its time limit is left of the call's."""
_CHILD = """
import json, pathlib, pkgutil, sys
function, arguments, file = sys.argv[1:]
pathlib.Path(file).write_text(json.dumps(pkgutil.resolve_name(function)(*json.loads(arguments))))
"""


class Check(NamedTuple):
    function: str
    """`MODULE:NAME`. It returns a dict with a `status` (passed, failed or skipped) and a one-line `summary`."""
    arguments: tuple[Any, ...]
    seconds: float
    """After this long it is taken to hang."""


def all_checks(folder: Path, settings: list[str], *, comparisons: bool) -> dict[str, Check]:
    """In order of value. Each gets a process of its own, since a kernel that faults takes its CUDA context with it."""

    def check(name: str, *arguments: Any, seconds: float = 300) -> Check:
        return Check(f"benchmarks.checks:{name}", arguments, seconds)

    found = {
        "speed": check("speed", settings, seconds=400),
        "training": check("training", os.fspath(folder / "training"), ["train.profile=true", *settings]),
        "doctor": check("doctor", settings),
        "float16": check("training", os.fspath(folder / "float16"), [*settings, "model.dtype=float16"]),
        **{f"race-{name}": check("kernel", name) for name in ("cudnn", "mosaic", "triton", "blocked")},
        "speed-untracked": check("speed", [*settings, "train.track_norms=false"]),
    }
    if comparisons:
        found |= {f"pytorch-{name}": check("steps", name, seconds=400) for name in ("gpt2-124m", "minintp-4")}
        for length, documents in itertools.product((2048, 512, 8192), (1, 4)):
            found[f"attention-{length}x{documents}"] = check("attention", length, documents)
    return found


def run_check(check: Check, log: Path, seconds: float) -> dict[str, Any]:
    """Its result, or why there is none. The process, and all that it started, are gone on return."""
    answer, began = log.with_suffix(".json"), time.monotonic()
    answer.unlink(missing_ok=True)
    # The presets are a package only once the project is installed, so a link of that name stands in.
    (presets := log.parent / "jaxntp_presets").unlink(missing_ok=True)
    presets.symlink_to(ROOT / "configs")
    path = os.pathsep.join(map(os.fspath, filter(None, [ROOT, log.parent, os.environ.get("PYTHONPATH")])))
    with log.open("wb") as output:  # not a pipe, which a surviving grandchild could hold open
        process = subprocess.Popen(
            [sys.executable, "-c", _CHILD, check.function, json.dumps(check.arguments), answer],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        ending = f"its process ended with status {process.wait(seconds)}"
    except subprocess.TimeoutExpired:
        ending = None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
            process.wait(10)
    try:
        result = json.loads(answer.read_text())
    except (OSError, ValueError):
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        why = ending or f"it was stopped after {seconds:.0f} s"
        result = {"status": "failed" if ending else "timed out", "summary": f"{why}. {log} ends: {last_line}"}
    return result | {"seconds": round(time.monotonic() - began, 1)}


def run_checks(checks: dict[str, Check], out: Path, stamp: str, deadline: float, *, again: bool = False) -> int:
    """Run those that `out` lacks under this `stamp`, until the `deadline` of `time.monotonic`. Gives the status."""
    report = json.loads(out.read_text()) if out.exists() else {}
    results = report.setdefault("checks", {})
    pending = [name for name in checks if again or results.get(name, {}).get("stamp") != stamp]
    for index, name in enumerate(list(pending)):
        check, left = checks[name], deadline - time.monotonic()
        if index and left < _LEAST_SHARE * check.seconds:
            break
        print(f"{name}: running", flush=True)
        result = run_check(check, out.with_suffix("") / f"{name}.log", min(check.seconds, left))
        if index and result["status"] == "timed out" and left < check.seconds:
            break  # it was not given its whole time, so it goes first in the next call
        results[name] = result | {"stamp": stamp}
        (written := out.with_suffix(".tmp")).write_text(json.dumps(report, indent=2) + "\n")
        written.replace(out)
        pending.remove(name)
        print(f"{name}: {result['status']}: {result['summary']}", flush=True)

    done = {name: results[name] for name in checks if name not in pending}
    print(f"\nSo far, in {out}:")
    for name, result in done.items():
        print(f"  {name:<20}{result['status']:<11}{result['summary']}")
    if pending:
        print(f"Still to do: {' '.join(pending)}. Run this again{' with --only and those' * again}.")
        return UNFINISHED
    return int(any(result["status"] not in ("passed", "skipped") for result in done.values()))


def _stamp(device: str, settings: list[str]) -> str:
    sources = sorted(file for folder in ("jaxntp", "benchmarks") for file in (ROOT / folder).rglob("*.py"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:12]
    return " ".join([f"{device}, code {digest}", *settings])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "settings", nargs="*", metavar="key=value", help="such as model.attention=blocked, if one hangs"
    )
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check.json"))
    parser.add_argument("--minutes", type=float, default=7.5, help="the most that this call takes (default: 7.5)")
    parser.add_argument("--only", nargs="+", metavar="CHECK", help="run these, even if they have results")
    parser.add_argument("--checks-only", action="store_true", help="leave out the comparisons with PyTorch")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU; give settings for a small model")
    args = parser.parse_args()
    deadline, out = time.monotonic() + 60 * args.minutes, args.out.resolve()
    if out.suffix != ".json" or not args.minutes >= 1:
        parser.error("--out must end in .json, and --minutes must be at least 1.")
    checks = all_checks(folder := out.with_suffix(""), args.settings, comparisons=not args.checks_only)
    if not set(args.only or ()) <= checks.keys():
        parser.error(f"The checks are: {' '.join(checks)}")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that `run_check` ends its process, which holds the GPU
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    folder.mkdir(parents=True, exist_ok=True)
    device = run_check(Check("benchmarks.checks:device", (), 0), folder / "device.log", min(120, 30 * args.minutes))
    if device["status"] != "passed":
        parser.error(f"JAX or jaxntp does not start: {device['summary']}")
    if device["platform"] != ("cpu" if args.cpu else "gpu"):
        parser.error(f"JAX runs on {device['summary']}. `jaxntp doctor` explains a GPU that is not used; see --cpu.")
    chosen = {name: checks[name] for name in args.only or checks}
    return run_checks(chosen, out, _stamp(device["summary"], args.settings), deadline, again=bool(args.only))


if __name__ == "__main__":
    raise SystemExit(main())
