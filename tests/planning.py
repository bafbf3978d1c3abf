"""The topology's and the memory plan's answers for a whole config."""

from dataclasses import replace

from mopd.base.run_folder import RunFolder
from mopd.prepare.checks.disk import disk_bytes
from mopd.prepare.checks.placement import plan_memory
from mopd.prepare.memory.demand import Demand
from mopd.prepare.memory.estimate import Planner
from mopd.prepare.topology import Topology


def estimate_gpus(config, count, size, sample_tokens):
    demand = replace(Demand.of(config, 0), sample_tokens=sample_tokens)
    return Planner(count, size, demand).estimate(Topology.of(config))


def host_bytes(config):
    return estimate_gpus(config, 64, 2**40, 1024).host


def plan(config, hardware, refuses=True):
    return plan_memory(Topology.of(config), config.placement == "auto", hardware, Demand.of(config, 512), refuses)


def teachers_by_process(config):
    return [list(teachers) for teachers in Topology.of(config).teachers]


def estimate_disk(config):
    folder = RunFolder(config.output)
    return disk_bytes(Topology.of(config), config.evaluates, folder.saved_updates(), folder.model.exists())
