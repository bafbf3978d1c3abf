"""Finds settings under which a run fits its GPUs, by trying them in the planner, the least invasive first."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, TypeVar

from mopd.base.errors import InputError
from mopd.config import LoraConfig, Section
from mopd.config.config_file import set_key
from mopd.prepare.memory.estimate import GIB, Planner, host_bytes
from mopd.prepare.topology import Role, Topology

# Config keys and their values, as overrides give them.
Settings = dict[str, Any]
S = TypeVar("S", bound=Section)

# An engine that fills its share of a GPU needs the rest for its activations and graphs.
LARGEST_SHARE = 0.92
# Beyond its weights, it is given this share of a GPU for a cache that serves more than one request at a time.
CACHE_SHARE = 0.05


def advise(topology: Topology, planner: Planner) -> str:
    """Suggests, in a sentence, the overrides that would make the run fit its GPUs."""
    if (settings := fitting_settings(topology, planner)) is None:
        return (
            f"No settings fit this run on {planner.count} GPU{'s' * (planner.count > 1)} of {planner.size / GIB:.1f} "
            "GiB, not even LoRA. Use more or larger GPUs, smaller models or shorter samples."
        )
    overrides = " ".join(f"{key}={json.dumps(value)}".replace('"', "") for key, value in settings.items())
    if "training.offload_optimizer" not in settings:
        return f"By the same plan, it fits with: {overrides}"
    host = sum(host_bytes(changed(topology, settings)).values())
    return (
        f"By the same plan, and given {host / GIB:,.1f} GiB of host memory for the trainer, it fits with: {overrides}"
    )


def fitting_settings(topology: Topology, planner: Planner) -> Settings | None:
    """Finds a minimal set of overrides that fit: none can be left out, and no token budget can be doubled."""
    tries = (
        (layout, may_share, _ladders(topology, planner, counts))
        for layout, may_share in _layouts(topology, planner)
        for counts in _divisions(topology, planner, layout)
    )
    for layout, may_share, ladders in tries:
        # Start with every setting at its most frugal. Then relax each as far as still fits, the most invasive first.
        steps = [ladder[-1] for ladder in ladders]
        if (found := _tried(topology, planner, [*steps, layout], may_share)) is None:
            continue
        for index, ladder in reversed(list(enumerate(ladders))):
            for steps[index] in ladder:
                if (found := _tried(topology, planner, [*steps, layout], may_share)) is not None:
                    break
        return found
    return None


def changed(topology: Topology, settings: Settings) -> Topology:
    """The same roles with these settings. Raises ValueError if a section's own rules forbid them."""

    def section(key: str, before: S) -> S:
        tree = before.model_dump()
        for name in (name for name in settings if name.startswith(f"{key}.")):
            set_key(tree, name.removeprefix(f"{key}."), settings[name], "the plan")
        return before.model_validate(tree)

    return replace(
        topology,
        student=section("student", topology.student),
        training=section("training", topology.training),
        rollout=section("rollout", topology.rollout),
        models=[{name: section(f"teachers.{name}", each[name]) for name in each} for each in topology.models],
    )


def _tried(topology: Topology, planner: Planner, parts: list[Settings], may_share: bool) -> Settings | None:
    """Combines the settings, adds any memory shares that they need, and returns them if the run then fits."""
    settings = {key: value for part in parts for key, value in part.items()}
    try:
        if may_share:
            settings |= _shares(changed(topology, settings), planner)
        return settings if planner.estimate(changed(topology, settings)).fits else None
    except (InputError, ValueError):  # The roles cannot be placed so, or the config forbids it.
        return None


def _divisions(topology: Topology, planner: Planner, layout: Settings) -> list[list[int]]:
    """The larger values of `expert_ranks` that a layout allows, and then none, since the exchange takes memory too."""
    training = topology.training
    counts = planner.expert_ranks(
        topology.student, training.shard_ranks or layout.get("training.ranks", training.ranks)
    )
    return [larger, []] if (larger := [count for count in counts if count > training.expert_ranks]) else [[]]


def _ladders(topology: Topology, planner: Planner, expert_ranks: list[int]) -> list[list[Settings]]:
    """For each setting that saves memory without changing the result, its values from no change to the most frugal."""
    training = topology.training

    def halved(role: Role, name: str, budget: int) -> list[Settings]:  # A budget below one sample saves nothing.
        sizes = (budget >> shift for shift in range(1, budget.bit_length()))
        return [_setting(role, name, size) for size in sizes if 2 * size > planner.demand.sample_tokens]

    trainer, *others = topology.roles
    ladders = [
        [{"training.activation_checkpointing": True}] * (not training.activation_checkpointing),
        halved(trainer, "micro_batch_tokens", training.micro_batch_tokens),
    ]
    for role in reversed(others):  # The teachers come first, since they generate only once.
        if role.engine and (budget := role.engine.capabilities.cache_tokens):
            ladders.append(halved(role, "engine.cache_tokens", budget))
    ladders.append([{"training.expert_ranks": count} for count in expert_ranks])
    ladders.append([{"training.offload_optimizer": True}] * (not training.offload_optimizer))
    return [[{}, *ladder] for ladder in ladders]


def _layouts(topology: Topology, planner: Planner) -> Iterator[tuple[Settings, bool]]:
    """Yields layouts to try, in order: the current one, new memory shares, more GPUs, and then all those with LoRA."""
    training = topology.training
    adapter: Settings = {"student.lora.rank": LoraConfig().rank}
    adapter |= {} if topology.rollout.weight_route.takes_adapters else {"rollout.weights": "disk"}
    # Explicit GPU lists would leave no room for a role to grow, so a new layout assigns every role afresh.
    placed = {f"{key}.gpus": None for role in topology.roles if role.given_gpus for key in role.keys}
    wider = _wider_servers(topology, planner)
    engines = sum(role.replicas * role.gpus for role in changed(topology, wider | placed).roles if role.engine)
    counts = sorted({planner.count - engines, *(2**power for power in range(planner.count.bit_length()))})
    # Fewer ranks leave room for wider servers.
    others = (count for count in counts if count > training.ranks or (wider and count == planner.count - engines))
    together = math.lcm(training.shard_ranks or 1, training.sequence_ranks, training.expert_ranks)
    ranks = [{"training.ranks": count} for count in others if not count % together]
    layouts = [wider | placed if wider else {}, *(more | wider | placed for more in ranks)]
    for extra, layout in product([{}] if topology.student.lora else [{}, adapter], layouts):
        yield from ((layout | extra, may_share) for may_share in (False, True))


def _wider_servers(topology: Topology, planner: Planner) -> Settings:
    """More tensor parallelism for each server whose weights no share of its GPUs can hold."""
    shares, settings = planner.estimate(topology).shares, Settings()
    for role in topology.roles:
        width, least = role.engine and role.engine.capabilities.tensor_parallel, shares.get(role.key, 0)
        if width and least > LARGEST_SHARE:
            factor = 2 ** math.ceil(math.log2(least / LARGEST_SHARE))
            settings |= _setting(role, "engine.tensor_parallel", factor * width)
    return settings


def _shares(topology: Topology, planner: Planner) -> Settings:
    """Raises each share that is too small, and on a GPU that is too full lowers those that an engine would fill."""
    estimate, settings = planner.estimate(topology), Settings()
    crowded = {key for roles in estimate.gpus.values() if sum(roles.values()) > planner.size for key in roles}
    for role in (role for role in topology.roles if role.key in estimate.shares):
        least = estimate.shares[role.key]
        if least > (role.memory_share or math.inf) or (role.fills_share and role.key in crowded):
            enough = math.ceil(100 * least) / 100
            enough = min(round(enough + CACHE_SHARE, 2), LARGEST_SHARE) if role.fills_share else enough
            settings |= _setting(role, "engine.memory_share" if role.engine else "memory_share", enough)
    return settings


def _setting(role: Role, name: str, value: Any) -> Settings:
    """Teachers in one process must have equal settings, so each gets the value."""
    return {f"{key}.{name}": value for key in role.keys}
