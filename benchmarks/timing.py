"""Wall-clock timers, and the number of usable cores."""

import statistics
import time

from joblib import cpu_count

CORE_COUNT = cpu_count()


def time_call(function):
    """Return the seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def time_interleaved(*functions, repeats=5, pause=0.0):
    """Return each function's median seconds over interleaved runs, after warming up the first."""
    functions[0]()
    timings = [[] for _ in functions]
    for _ in range(repeats):
        for function, durations in zip(functions, timings, strict=True):
            time.sleep(pause)  # lets the previous library's threads stop spinning
            durations.append(time_call(function)[0])
    return [statistics.median(durations) for durations in timings]
