"""The CPU and memory usage of each component."""

import os
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.engine import get_worker_role


def _get_process_tree(process):
    return [process, *process.children(recursive=True)]


def get_cpu_seconds(components):
    """`components` maps a name to its processes. An exited child's time counts towards its parent."""
    seconds_by_component = Counter()
    for name, processes in components.items():
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                seconds_by_component[name] += sum(process.cpu_times()[:4])
    return seconds_by_component


def sum_system_seconds(cpu_seconds):
    """Returns the CPU seconds of the engine, Kafka and PostgreSQL."""
    return cpu_seconds.total() - cpu_seconds["receiver"] - cpu_seconds["publisher"]


def divide_cpu_seconds(cpu_seconds, delivery_count):
    """Returns a metric for each component: its microseconds of CPU for one delivery."""
    return {f"µs in {name}": seconds / delivery_count * 1e6 for name, seconds in cpu_seconds.items()}


def get_engine_components(run):
    components = {"supervisor": [psutil.Process(run.process.pid)]}
    for worker in run.get_workers():
        components.setdefault(get_worker_role(worker), []).append(worker)
    return components


def get_other_components(servers, sink):
    return {
        "PostgreSQL": _get_process_tree(psutil.Process(servers.postgres.pid)),
        "Kafka": _get_process_tree(psutil.Process(servers.kafka.brokers[0].pid)),
        "receiver": [psutil.Process(sink.process.pid)],
        "publisher": [psutil.Process(os.getpid())],
    }


def get_memory_megabytes(components):
    """Returns the total proportional set size (PSS)."""
    return (
        sum(process.memory_full_info().pss for processes in components.values() for process in processes)
        / 1e6
    )
