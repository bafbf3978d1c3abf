"""Measures how far each quantised teacher is from its original, once for each run."""

import asyncio
import gc
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch
from torch import Tensor, nn

from mopd import hub
from mopd.base import turns
from mopd.base.errors import CrashError, RunError
from mopd.base.logs import log
from mopd.base.run_folder import RunFolder, read_document
from mopd.base.system import release_memory
from mopd.config import EvaluationConfig, TeacherConfig, TimeoutsConfig
from mopd.config.resolved import ResolvedConfig
from mopd.config.teaching import Contact
from mopd.data import Row, rows_by_domain
from mopd.engines import in_process
from mopd.evaluation.asking import Asking, Evaluation, evaluate
from mopd.models import lora, quantization
from mopd.models.architecture import blocks
from mopd.models.batch import Pair
from mopd.models.model import CausalModel, pick_device
from mopd.models.precision import pick_dtype
from mopd.prepare.strategy.answer_lengths import first_prompts
from mopd.rpc.clients.teacher import TeacherClient, TeacherError
from mopd.runs.manifest import add_to_manifest
from mopd.runs.stored_models import Loadable, described_student
from mopd.samples.prompt import make_prompt
from mopd.samples.sample import INT
from mopd.samples.wire import unpack
from mopd.text.tokenizer import Tokenizer

ENTRY = "quantized"  # in the manifest
PROMPTS = 16  # of each domain
MOST_TOKENS = 128  # of each answer
BATCH_TOKENS = 4096
LATE = "waited {:g} s (timeouts.startup and timeouts.evaluation) for {}"


def measure(config: ResolvedConfig) -> None:
    """Called by the trainer, before it loads the student. It records the figures in the manifest."""
    folder = RunFolder(config.output)
    teachers = {name: teacher for name, teacher in config.teaching.active.items() if teacher.quantize}
    if not teachers or ENTRY in read_document(folder.manifest):
        return
    found = {}
    for name, teacher in Loadable(folder.start, config.timeouts.startup).teachers(teachers).items():
        tokenizer = Tokenizer.for_teacher(teacher, config.sampling)
        answers = _answers(config, name, tokenizer)
        with turns.borrowing():
            # Its limit is in real time, since `turns.clock` stands still while another role waits for this turn.
            device, seconds = pick_device(config.training.device), _patience(config.timeouts)
            comparing = ThreadPoolExecutor(1).submit(compare, teacher, tokenizer, answers, device)
            if not wait([comparing], seconds).done:
                raise CrashError(LATE.format(seconds, f"the comparison of teacher {name} with its original"))
            domains = comparing.result()
            gc.collect()
            torch.cuda.empty_cache()
        found[name] = {"quantize": teacher.quantize, "domains": domains}
        log.info("quantized_teacher", teacher=name, **found[name])
        release_memory()
    add_to_manifest(folder, **{ENTRY: found})


@torch.no_grad()
def compare(
    teacher: TeacherConfig, tokenizer: Tokenizer, answers: Mapping[str, Sequence[Pair]], device: torch.device
) -> dict[str, dict[str, float]]:
    """By domain, token means over its answers: KL(quantised || original), and how often the top tokens are the same."""
    dtype = pick_dtype(in_process(teacher.engine).dtype, device, teacher.source)
    module = hub.load_module(teacher.source, dtype)
    with quantization.afterwards(module, teacher.quantize, device):
        if adapter := lora.fetch_adapter(teacher):
            module = lora.load_alone(module, adapter)
        _lend_blocks(module, device)
        model = CausalModel(module, tokenizer.known, pack=False, processor=tokenizer.processor)
        if model.vision:
            model.vision.keeps = False  # The tower is about to be quantised too.
        originals = {domain: _states(model, pairs) for domain, pairs in answers.items()}
    return {domain: _distance(model, _states(model, pairs), originals[domain]) for domain, pairs in answers.items()}


def _answers(config: ResolvedConfig, name: str, tokenizer: Tokenizer) -> dict[str, list[Pair]]:
    """What the teacher's service samples for each domain that it scores."""
    teaching, student = config.teaching, Tokenizer(described_student(config.student), config.sampling)
    routes = {domain: teaching.routes.get(domain, "") for domain in config.trained_domains}
    domains = {d: config.domains[d] for d, route in routes.items() if name in (route, teaching.references.get(route))}
    found = {}
    for domain, rows in rows_by_domain(domains, config.divisions).items():
        prompts = first_prompts(config.episode_rules, domain, rows, student, config.seed)[:PROMPTS]
        limit = min(MOST_TOKENS, config.max_tokens(domain))
        asking = Asking(domain, EvaluationConfig(temperature=1), limit, config.seed)
        try:
            sampled = asyncio.run(_sample(config.contacts[name], asking, prompts))
        except TeacherError as error:  # It refuses one of the prompts, which training will name.
            log.warning("quantized_teacher_not_measured", teacher=name, domain=domain, cause=str(error))
            continue
        both = zip(sampled.rows, sampled.answers, strict=True)
        found[domain] = [Pair(make_prompt(row.prompt, tokenizer), unpack(a.tokens, INT)) for row, a in both if a.tokens]
    return {domain: pairs for domain, pairs in found.items() if pairs}


async def _sample(teacher: Contact, asking: Asking, prompts: Sequence[Row]) -> Evaluation:
    try:
        async with turns.timeout(seconds := _patience(teacher.timeouts)):
            return await evaluate(TeacherClient(teacher).solve, asking, prompts)
    except TimeoutError:
        raise RunError(LATE.format(seconds, f"the answers of the quantised teacher {teacher.name}")) from None


def _patience(timeouts: TimeoutsConfig) -> float:
    return timeouts.startup + timeouts.evaluation


def _lend_blocks(module: nn.Module, device: torch.device) -> None:
    """Has each block on the device only while it runs, so the model need not fit there. The rest moves for good."""
    on_host: dict[Tensor, Tensor] = {}

    def tensors(part: nn.Module) -> Iterable[Tensor]:
        return (*part.parameters(), *part.buffers())

    def fetch(block: nn.Module, _inputs: object) -> None:
        for tensor in tensors(block):
            on_host[tensor], tensor.data = tensor.data, tensor.data.to(device)

    def drop(*_: object) -> None:
        while on_host:
            tensor, values = on_host.popitem()
            tensor.data = values

    for tensor in set(tensors(module)).difference(*map(tensors, blocks(module))):
        tensor.data = tensor.data.to(device)
    for block in blocks(module):
        block.register_forward_pre_hook(fetch)
        block.register_forward_hook(drop, always_call=True)


def _states(model: CausalModel, pairs: Sequence[Pair]) -> Tensor:
    batches = model.micro_batches(pairs, lambda pair: pair.prompt.followed_by(pair.response), BATCH_TOKENS)
    return torch.cat([model.states(model.batch(batch)) for batch in batches])


def _distance(model: CausalModel, quantized: Tensor, original: Tensor) -> dict[str, float]:
    nats = same = 0.0
    for chunk in model.chunks(tokens := len(original)):
        ours, theirs = model.logprobs(quantized[chunk]), model.logprobs(original[chunk])
        nats += float((ours.exp() * (ours - theirs)).sum())
        same += int((ours.argmax(1) == theirs.argmax(1)).sum())
    return {"kl": nats / tokens, "same_top_token": same / tokens, "tokens": tokens}
