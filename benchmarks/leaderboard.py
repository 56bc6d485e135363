"""The fast build path on the `load_inline` solutions of KernelBench's leaderboard.

    python benchmarks/leaderboard.py LEADERBOARD share
    python benchmarks/leaderboard.py LEADERBOARD speed same --peer KERNELBENCH [--seed N]

LEADERBOARD and KERNELBENCH are checkouts of those repositories. Exits 1 if a target is missed.

share  builds every solution. It needs a CUDA build of torch, but no GPU if TORCH_CUDA_ARCH_LIST
       is set. It uses your build cache.
speed  times the verdicts on 16 of them, beside KernelBench's evaluator.
same   compares the SASS and the verdicts of 20 with the ordinary build's. It needs cuobjdump.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing.connection
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest import mock

from kernelbench_peer import peer_evaluator, peer_outcome
from sweeping import command_of, environment_for, sweep
from targets import report, table

from kernelgauge import TraceSet
from kernelgauge.building import cache, paths
from kernelgauge.building.extensions import building_extensions
from kernelgauge.formats.solution import solution_hash

CORES = len(os.sched_getaffinity(0))
TIMED, COMPARED = 16, 20


def solutions_in(checkout):
    """Each one's file and its problem's."""
    assets, found = checkout / "docs/assets", {}
    for title, ranked in json.loads((assets / "data.json").read_text()).items():
        level, number = re.match(r"Level (\d+): (\d+)", title).groups()
        for entry in ranked:
            file = assets / f"solutions/{entry['file']}.py"
            if file.exists() and "load_inline" in file.read_text():
                found[file] = assets / f"problems/l{level}_p{number}.py"
    return sorted(found.items())


def write_pair(folder, name, problem, source):
    """A problem and a solution named level_L_problem_N..., as a KernelBench run lays them out."""
    level, number = re.match(r"level_(\d+)_problem_(\d+)", name).groups()
    files = {f"level{level}/{number}_of_level{level}.py": problem, f"run/{name}.py": source}
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)


def write_dataset(folder, sample):
    for file, problem in sample:
        level, number = re.findall(r"\d+", problem.name)
        name = f"level_{level}_problem_{number}_{file.stem[:8]}"
        write_pair(folder, name, problem.read_text(), file.read_text())
    return folder


def listed(folder):
    """Each solution's source, its problem's, and the key of its folder of extensions."""
    for solutions in TraceSet.from_path(folder).solutions.values():
        for solution in solutions:
            problem = next(folder.glob(f"level*/{solution.definition}.py")).read_text()
            yield solution.sources[0].content, problem, solution_hash(solution)[:32]


def import_for_forks():
    """The import asks whether there is a GPU. Asked through CUDA, no fork could use it."""
    with mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        importlib.import_module("torch.utils.cpp_extension")


def in_forks(function, arguments, at_once):
    """Each call has a process of its own, and gives None if that dies."""
    answers, running = [None] * len(arguments), {}

    def child(writer, argument):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        writer.send(function(*argument))

    def wait_until(count):
        while len(running) > count:
            for sentinel in multiprocessing.connection.wait(running):
                place, reader, process = running.pop(sentinel)
                process.join()
                with contextlib.suppress(EOFError):
                    answers[place] = reader.recv() if reader.poll() else None

    for place, argument in enumerate(arguments):
        wait_until(at_once - 1)
        reader, writer = multiprocessing.Pipe(duplex=False)
        process = multiprocessing.get_context("fork").Process(target=child, args=(writer, argument))
        process.start()
        running[process.sentinel] = place, reader, process
    wait_until(0)
    return answers


def build_one(source, problem, key, path):
    """Whether its extensions build and load, and how each was built."""
    names = {"__name__": "solution"}
    with cache.extensions_folder(key), building_extensions(path):
        try:
            exec(problem + "\n" + source, names)
            if not paths.built:
                names["ModelNew"](*names["get_init_inputs"]())
        except Exception as error:  # noqa: BLE001 - such as for want of a GPU, after the build
            if isinstance(error, ImportError) or "Error building extension" in str(error):
                return False, [*paths.built.values()]
    return bool(paths.built), [*paths.built.values()]


def share(everything):
    import_for_forks()
    arguments = [(f.read_text(), p.read_text(), f.stem, "fast") for f, p in everything]
    counts = Counter()
    for (file, _), outcome in zip(everything, in_forks(build_one, arguments, CORES), strict=True):
        has_built, builds = outcome or (False, [])
        reasons = [built.reason for built in builds if built.path != "fast"]
        kind = "not at all" if not has_built else "ordinary" if reasons else "fast"
        counts[kind] += 1
        if kind != "fast":
            print(f"{file.stem}: {kind}: {reasons}", flush=True)
    table(["built", "solutions"], counts.items())
    part = counts["fast"] / (counts["fast"] + counts["ordinary"])
    return {f"the fast path builds 95% of those that build ({part:.1%})": part >= 0.95}


def peer_builds(checkout, source, key):
    with cache.extensions_folder(key) as folder:  # so that `same` need not build them again
        return peer_evaluator(checkout).build_compile_cache(source, build_dir=str(folder))[0]


def speed(sample, scratch, checkout):
    folder = write_dataset(scratch / "timed", sample[:TIMED])
    ours = sweep(None, folder, scratch / "fast")
    solutions = list(listed(folder))
    print(
        f"Kernelgauge: {ours.whole_s:.1f} s, of which {ours.steady_s:.1f} s after its first verdict"
    )
    print(ours.stages)
    if not checkout:
        return {}
    # The peer's builds are forked with torch imported, which its own scripts do not do.
    builds = [(checkout, source, key) for source, _, key in solutions]
    started = time.perf_counter()
    built = sum(map(bool, in_forks(peer_builds, builds, CORES)))
    building_s, passed = time.perf_counter() - started, 0
    print(f"KernelBench has built {built} in {building_s:.1f} s", flush=True)
    for source, problem, key in solutions:
        build_dir = str(cache.cache_root() / "extensions" / key)
        outcome = peer_outcome(checkout, problem, source, build_dir=build_dir)
        passed += outcome == "passed"
        peer_s = time.perf_counter() - started
        print(f"{peer_s:.0f} s: {outcome}", flush=True)
    rows = [
        ("Kernelgauge", f"{ours.whole_s:.1f}", len(ours.traces), ours.passed),
        ("KernelBench", f"{peer_s:.1f}", TIMED, passed),
    ]
    table(["", "seconds", "verdicts", "passed"], rows)
    ratio = peer_s / ours.whole_s
    return {f"verdicts 10 times as fast ({ratio:.1f})": ratio >= 10 and len(ours.traces) == TIMED}


def sass_of(library):
    """By each kernel's demangled name, its instructions with their encodings."""
    dump = subprocess.run(["cuobjdump", "-sass", library], capture_output=True, check=False).stdout
    dump = subprocess.run(["c++filt"], input=dump, capture_output=True, check=True).stdout.decode()
    parts = re.split(r"Function : (.*)", dump)
    return {
        name.strip(): re.findall(r"/\*.*\*/", re.sub(" +", " ", code))
        for name, code in zip(parts[1::2], parts[2::2], strict=True)
    }


def same(sample, scratch):
    verdicts, paths_taken, sass = {}, {}, {}
    for path in ("fast", "ordinary"):
        folder = write_dataset(scratch / f"compared-{path}", sample)
        run = sweep(None, folder, scratch / path, ["--build", path, "--seed", "1"])
        records = {trace.solution: trace.evaluation.kernelgauge for trace in run.traces}
        verdicts[path] = {name: record.cause or "passed" for name, record in records.items()}
        builds = [b for r in records.values() if r.provenance for b in r.provenance.builds]
        paths_taken[path] = Counter(built.path for built in builds)
        root = scratch / path / "ours/extensions"
        sass[path] = {
            (file.relative_to(root), name): code
            for file in root.glob("*/*/*.so")
            for name, code in sass_of(file).items()
        }
        print(f"{path}: {Counter(verdicts[path].values())}, extensions {paths_taken[path]}")
    kernels = sass["fast"].keys() | sass["ordinary"].keys()
    unequal = [key for key in kernels if sass["fast"].get(key) != sass["ordinary"].get(key)]
    differing = verdicts["fast"].items() ^ verdicts["ordinary"].items()
    for difference in (*unequal, *differing):
        print("differs:", difference)
    return {
        f"equal SASS ({len(kernels) - len(unequal)} of {len(kernels)} kernels)": (
            bool(kernels) and not unequal
        ),
        f"equal verdicts on {COMPARED}": len(verdicts["fast"]) == COMPARED and not differing,
    }


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("leaderboard", type=Path)
    parser.add_argument("sections", nargs="+", choices=["share", "speed", "same"])
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the caches and the results")
    arguments, targets = parser.parse_args(), {}
    everything = solutions_in(arguments.leaderboard)
    sample = random.Random(arguments.seed).sample(everything, COMPARED)
    with contextlib.ExitStack() as stack:
        scratch = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if "share" in arguments.sections:
            targets |= share(everything)
        if {"speed", "same"} & set(arguments.sections):
            by_peer = TIMED if arguments.peer and "speed" in arguments.sections else 0
            prepare(sample[by_peer:] if "same" in arguments.sections else [], scratch)
        if "speed" in arguments.sections:
            targets |= speed(sample, scratch, arguments.peer)
        if "same" in arguments.sections:
            targets |= same(sample, scratch)
    return report(targets)


def prepare(sample, scratch):
    """The untimed work: our cache's preparation, and the ordinary builds that only `same` needs."""
    os.environ["KERNELGAUGE_CACHE_PATH"] = str(scratch / "ordinary/ours")
    import_for_forks()
    started = time.perf_counter()
    command, environment = command_of(None), environment_for(None, scratch / "fast")
    with subprocess.Popen([*command, "cache", "prepare"], env=environment) as preparing:
        rest = listed(write_dataset(scratch / "rest", sample)) if sample else ()
        in_forks(build_one, [(*each, "ordinary") for each in rest], CORES)
    if preparing.returncode:
        sys.exit("the cache could not be prepared")
    print(f"prepared in {time.perf_counter() - started:.0f} s", flush=True)


if __name__ == "__main__":
    sys.exit(main())
