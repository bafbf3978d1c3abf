"""Finds settings under which a run fits its GPUs, by trying them in the planner, the least invasive first."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, TypeVar

from mopd.base.errors import InputError
from mopd.config import LoraConfig, Section, rules
from mopd.config.config_file import set_key
from mopd.config.models import REFERENCE_SUFFIX
from mopd.prepare.memory.estimate import GIB, Planner
from mopd.prepare.topology import Role, Topology

# Config keys and their values, as overrides give them.
Settings = dict[str, Any]
# The values of one setting, from no change to the most frugal.
Ladder = list[Settings]
S = TypeVar("S", bound=Section)

# An engine that fills its share of a GPU needs the rest for its activations and graphs.
LARGEST_SHARE = 0.92
# Beyond its weights, it is given this share of a GPU for a cache that serves more than one request at a time.
CACHE_SHARE = 0.05


def advise(topology: Topology, chooses: bool, planner: Planner) -> str:
    """Suggests the overrides that would make the run fit. If mopd `chooses`, they may rely on any placement."""
    plain = fitting_settings(topology, chooses, planner, lambda ladders: ladders)
    # Quantising is offered if it spares another change. If nothing else fits, as little as possible is quantised.
    rounding = _quantizations(topology)
    other = fitting_settings(topology, chooses, planner, lambda own: rounding + own if plain else own + rounding)
    options = [plain] if plain else []
    if other and any(key.endswith(".quantize") for key in other) and not (plain and plain.keys() <= other.keys()):
        options.append(other)
    if not options:
        return (
            f"No settings fit this run on {planner.count} GPU{'s' * (planner.count > 1)} of {planner.size / GIB:.1f} "
            "GiB, not even LoRA and `quantize`. Use more or larger GPUs, smaller models or shorter samples."
        )
    lines: list[str] = []
    for settings in options:
        host = sum(planner.choose(_placed(changed(topology, settings), chooses)).host.values())
        keys = (key for key in settings if not _is_inherited(key, settings))
        overrides = " ".join(f"{key}={json.dumps(settings[key])}".replace('"', "") for key in keys)
        lead = "Or else" if lines else "By the same plan"
        lines.append(f"{lead}, given {host / GIB:,.1f} GiB of host memory, it fits with: {overrides}")
    return "\n  ".join(lines)


def fitting_settings(
    topology: Topology, chooses: bool, planner: Planner, extend: Callable[[list[Ladder]], list[Ladder]]
) -> Settings | None:
    """Finds a minimal set of overrides that fit: none can be left out, and no token budget can be doubled."""
    tries = (
        (layout, may_share, extend(_ladders(topology, planner, counts)))
        for layout, may_share in _layouts(topology, chooses, planner)
        for counts in _divisions(topology, planner, layout)
    )
    for layout, may_share, ladders in tries:
        tried = partial(_tried, topology, chooses, planner, layout, may_share)
        # A step that the config forbids is no step, as that of quantising a student which has no adapter.
        ladders = [[step for step in ladder if _is_allowed(topology, step | layout)] or [{}] for ladder in ladders]
        # Start with every setting at its most frugal. Then relax each as far as still fits, the most invasive first.
        steps = [ladder[-1] for ladder in ladders]
        if (found := tried(steps)) is None:
            continue
        for index, ladder in reversed(list(enumerate(ladders))):
            for steps[index] in ladder:
                if (found := tried(steps)) is not None:
                    break
        return found
    return None


def changed(topology: Topology, settings: Settings) -> Topology:
    """The same roles with these settings. Raises ValueError if the config's rules forbid them."""

    def section(key: str, before: S) -> S:
        if not (names := [name for name in settings if name.startswith(f"{key}.")]):
            return before
        tree = before.model_dump()
        for name in names:
            set_key(tree, name.removeprefix(f"{key}."), settings[name], "the plan")
        return before.model_validate(tree)

    after = replace(
        topology,
        placement=settings.get("placement", topology.placement),
        student=section("student", topology.student),
        training=section("training", topology.training),
        rollout=section("rollout", topology.rollout),
        models=[{name: section(f"teachers.{name}", each[name]) for name in each} for each in topology.models],
    )
    rules.engine_can_do_it(after.rollout, after.student)
    return after


def _is_inherited(key: str, settings: Settings) -> bool:
    """An extrapolation's reference has no section of its own to override, and takes its teacher's settings."""
    return f"{REFERENCE_SUFFIX}." in key and key.replace(f"{REFERENCE_SUFFIX}.", ".") in settings


def _placed(topology: Topology, chooses: bool) -> list[Topology]:
    return topology.alternatives if chooses else [topology]


def _is_allowed(topology: Topology, settings: Settings) -> bool:
    try:
        changed(topology, settings)
    except ValueError:
        return False
    return True


def _tried(
    topology: Topology, chooses: bool, planner: Planner, layout: Settings, may_share: bool, steps: list[Settings]
) -> Settings | None:
    """Combines the settings, adds any memory shares that they need, and returns them if the run then fits."""
    settings = {key: value for part in [*steps, layout] for key, value in part.items()}
    with suppress(InputError, ValueError):  # The roles cannot be placed so, or the config forbids it.
        moves = bool(settings.pop("placement", None))  # The chart does not choose, so the advice names one.
        for placed in _placed(changed(topology, settings), chooses or moves):
            shares = _shares(placed, planner) if may_share else {}
            if planner.estimate(changed(placed, shares) if shares else placed).fits:
                return settings | shares | ({"placement": placed.placement} if moves else {})
    return None


def _divisions(topology: Topology, planner: Planner, layout: Settings) -> list[list[int]]:
    """The larger values of `expert_ranks` that a layout allows, and then none, since the exchange takes memory too."""
    training = topology.training
    counts = planner.expert_ranks(
        topology.student, training.shard_ranks or layout.get("training.ranks", training.ranks)
    )
    return [larger, []] if (larger := [count for count in counts if count > training.expert_ranks]) else [[]]


def _ladders(topology: Topology, planner: Planner, expert_ranks: list[int]) -> list[Ladder]:
    """The settings that save memory without changing the result."""
    training = topology.training

    def halved(role: Role, name: str, budget: int) -> list[Settings]:  # A budget below one sample saves nothing.
        sizes = (budget >> shift for shift in range(1, budget.bit_length()))
        return [_setting(role, name, size) for size in sizes if 2 * size > planner.demand.sample_tokens]

    # Teachers that take turns are changed together, or they would no longer share a process.
    trainer, *others = replace(topology, placement="teacher_turns").roles
    ladders = [
        [{"training.activation_checkpointing": True}] * (not training.activation_checkpointing),
        halved(trainer, "micro_batch_tokens", training.micro_batch_tokens),
    ]
    for role in reversed(others):  # The teachers come first, since they generate only once.
        if role.engine and (budget := role.engine.capabilities.cache_tokens):
            ladders.append(halved(role, "engine.cache_tokens", budget))
        if role.engine and role.engine.capabilities.prefetches and len(role.models) > 1:
            ladders.append([_setting(role, "engine.prefetch", False)])
    ladders.append([{"training.expert_ranks": count} for count in expert_ranks])
    ladders.append([{"training.offload_optimizer": True}] * (not training.offload_optimizer))
    return [[{}, *ladder] for ladder in ladders]


def _quantizations(topology: Topology) -> list[Ladder]:
    """Teachers are quantised alike, so that those on one model stay on one."""
    teachers = {f"teachers.{name}": teacher for teachers in topology.models for name, teacher in teachers.items()}
    able = [key for key, teacher in teachers.items() if teacher.engine.capabilities.quantizes]
    now = {key: teacher.quantize for key, teacher in teachers.items()} | {"student": topology.student.quantize}
    return [
        [{}, *({f"{key}.quantize": kind for key in keys if now[key] not in (kind, "nf4")} for kind in ("int8", "nf4"))]
        for keys in (able, ["student"])
    ]


def _layouts(topology: Topology, chooses: bool, planner: Planner) -> Iterator[tuple[Settings, bool]]:
    """Yields layouts to try, in order: the current one, new shares, more GPUs, other placements, and then LoRA."""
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
    moves = [{}] if chooses else [{}, {"placement": "auto"}]
    for extra, move, layout in product([{}] if topology.student.lora else [{}, adapter], moves, layouts):
        yield from ((layout | move | extra, may_share) for may_share in (False, True))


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
    phases = (roles for phases in estimate.phases.values() for roles in phases.values())
    crowded = {key for roles in phases if sum(roles.values()) > planner.size for key in roles}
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
