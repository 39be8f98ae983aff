"""Timing functions of the benchmarks. Run those on an idle machine. Peak memory needs Linux or macOS."""

import argparse
import os
import resource
import shlex
import statistics
import subprocess
import sys
import time
import timeit

SFUMATO = (sys.executable, "-m", "sfumato")
MAXRSS_PER_GB = 1e9 / (1 if sys.platform == "darwin" else 1024)


def build_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    return parser


def print_timing(name, seconds, maxrss=None):
    print(f"{name:<60}{seconds:8.3f} s" + (f"{maxrss / MAXRSS_PER_GB:7.2f} GB" if maxrss else ""), flush=True)
    return seconds


def time_function(name, function, repeat_count=1, warm_up=None):
    """Print the median time of `function` after one call of `warm_up` or itself, and the peak memory so far."""
    (warm_up or function)()
    seconds = statistics.median(timeit.repeat(function, "gc.enable()", repeat=repeat_count, number=1))
    return print_timing(name, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def time_command(name, *command, repeat_count=1):
    """Print the median time and the peak memory of a whole process."""
    launcher = [sys.executable, __file__, *map(str, command)]  # a direct child would inherit this process's peak
    runs = [map(float, subprocess.check_output(launcher).split()) for _ in range(repeat_count)]
    seconds, peaks = zip(*runs, strict=True)
    return print_timing(name, statistics.median(seconds), max(peaks))


def compare_with_peer(command, *arguments, timings):
    """Run `command`, whose last output is its seconds after warm-up, and print the speed-up of each of `timings`."""
    output = subprocess.check_output([*shlex.split(command), *map(str, arguments)])
    peer_seconds = print_timing(f"Peer: {command}", float(output.split()[-1]))
    print("  " + "; ".join(f"{name}: {peer_seconds / x:.2f} times as fast" for name, x in timings.items()), flush=True)


if __name__ == "__main__":
    start_time = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
    print(time.perf_counter() - start_time, usage.ru_maxrss)
    sys.exit(os.waitstatus_to_exitcode(status))
