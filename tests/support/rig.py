"""The real scheduler and workers in one process, without Ray."""

import dataclasses
import functools
import itertools
import os
from collections import defaultdict
from types import SimpleNamespace

from rayspec.api.service import Service
from rayspec.cluster.cpu_features import all_nodes_have_bfloat16
from rayspec.config.sampling_params import SamplingParams
from rayspec.config.settings import RewardConfig, TargetConfig
from rayspec.frontend.detokenizer import OutputProcessor
from rayspec.frontend.outputs import join, piece_of
from rayspec.frontend.parser_names import Parsers
from rayspec.frontend.prompts import PromptEncoder
from rayspec.kernels.cpu.native import NativeKernels
from rayspec.models.loading.build import kernels_for, load_decoder
from rayspec.models.loading.description import describe, vocabulary_of
from rayspec.models.specs.plan import ModelPlan
from rayspec.planning.activations import choose_activations
from rayspec.planning.kv_cache_dtype import with_kv_cache_dtype
from rayspec.protocol import BLOCK_SIZE
from rayspec.reward.function import FunctionReward
from rayspec.reward.guided import RewardGuided
from rayspec.sampling.sampler import Sampler
from rayspec.scheduler.limits import Limits
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.draft_runner import DraftRunner
from rayspec.speculation.proposers.matching import match_drafter
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.loading import load_drafter, load_target
from rayspec.workers.model_runner import ModelRunner
from rayspec.workers.worker import Worker
from tests.support.fake_models import PLAIN, executor_for

DEVICE = os.environ.get("RAYSPEC_TEST_DEVICE", "cpu")
BLOCKS = 256
POSITIONS = 512
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"


@functools.cache
def encoder(model):
    found = describe(model)
    tokenizer = found.source.load_tokenizer()
    return PromptEncoder(tokenizer, len(tokenizer), vocabulary_of(tokenizer, found.end_tokens), POSITIONS)


def service_of(encoder, **parsers):
    handle = SimpleNamespace(model="tiny", encoder=encoder, sampling_defaults={}, fingerprint="fp")
    return Service(handle, parsers=Parsers(**parsers))


def best_kernels(plan, activations="float32"):
    """The back end that an engine would choose."""
    if plan.device == "cpu":
        return NativeKernels(2, activations=activations)
    kernels, warnings = kernels_for(plan)
    assert not warnings
    return kernels


@functools.cache
def decoder(model, role="target", int8=False, dtype="auto", activations="float32", quantize="none", kv="auto"):
    """`role` keeps apart the caches of a model that drafts for itself."""
    multiplies_integers = DEVICE == "cpu" and (int8 or activations == "int8")
    spec = with_kv_cache_dtype(describe(model, dtype).spec, kv, multiplies_integers)
    plan = ModelPlan(spec, DEVICE, 2, encoder(model).vocab_size, POSITIONS, int8=int8, quantize=quantize)
    return load_decoder(plan, best_kernels(plan, activations), BLOCKS)


@functools.cache
def drafter_of(model, target, dtype):
    return match_drafter(model, None, describe(target, dtype), encoder(target).tokenizer)


class Rig:
    """`draft` is a model, or a stand-in for a `DraftRunner`. Time is counted in calls, so that runs repeat."""

    def __init__(
        self,
        target,
        draft=None,
        length=4,
        int8=False,
        dtype="auto",
        speculation=None,
        reward=None,
        activations="auto",
        quantize="none",
        kv_cache_dtype="auto",
        **limits,
    ):
        settings = TargetConfig(activations=activations, quantize=quantize)
        has_bfloat16 = functools.partial(all_nodes_have_bfloat16, embedded=True, seconds=0)
        activations = choose_activations(settings, describe(target, dtype).spec, DEVICE, has_bfloat16)
        self.encoder = encoder(target)
        score = None
        rule = None
        if reward:
            config = RewardConfig(**reward)
            self.encoder = dataclasses.replace(self.encoder, guidance=config.guidance())
            score = config.function and FunctionReward(config.function).score
            rule = RewardGuided(self.encoder.tokenizer.decode, not score)
        model = decoder(target, "target", False, dtype, activations, quantize, kv_cache_dtype)
        vocabulary = self.encoder.vocabulary
        drafter = drafter_of(draft, target, dtype) if isinstance(draft, str) else None
        defaults = {"blocks": BLOCKS, "max_positions": POSITIONS, "draft_positions": POSITIONS if draft else 0}
        limits = Limits(**defaults | {"proposer": drafter.proposer if drafter else draft and PLAIN} | limits)
        if model.spec.recurrent or (model.spec.window and not (model.spec.fallback or reward)):
            hybrid_blocks = 12 if model.spec.recurrent else 60
            limits = dataclasses.replace(limits, hybrid_blocks=hybrid_blocks, window=model.spec.window)

        self.target = ModelRunner(model, Sampler(model.kernels, vocabulary))
        self.proposer = None
        sampler = Sampler(model.kernels, vocabulary)
        if drafter and drafter.proposer != PLAIN:
            plan = ModelPlan(model.spec, DEVICE, 2, self.encoder.vocab_size, POSITIONS, drafter=drafter)
            if drafter.proposer.reads_target:
                self.target = load_target(plan, model.kernels, BLOCKS, vocabulary)
            ids = drafter.spec.vocab_size if drafter.vocabulary else plan.vocab_size
            plan = dataclasses.replace(plan, spec=drafter.spec, int8=int8, vocab_size=ids, window=limits.draft_window)
            self.proposer = load_drafter(plan, sampler, limits.blocks, vocabulary)
        elif draft:
            runner = DraftRunner(decoder(draft, "draft", int8, dtype, activations), sampler) if drafter else draft
            self.proposer = DraftModelProposer(runner, limits.blocks, limits.draft_positions, limits.draft_window)

        self.executor = executor_for(limits, rule=rule, **{"length": length} | (speculation or {}))
        self.scheduler = self.executor.scheduler
        ticks = itertools.count()
        first, second = (Worker(limits.num_slots, BLOCKS * BLOCK_SIZE, lambda: (next(ticks) / 300, 0.0)) for _ in "ab")
        second = first if self.executor.draft_mirror is self.scheduler.target_mirror else second
        first.target = self.target
        second.drafter = self.proposer
        self.workers = LocalWorkers(first, second, score, encoded=True)

    def stream(self, prompts, params):
        """Each prompt's pieces."""
        each = params if isinstance(params, list) else [params] * len(prompts)
        requests = [
            self.encoder.make_request(self.encoder.encode(p), one, p) for p, one in zip(prompts, each, strict=True)
        ]
        return self.run(requests)

    def respond(self, route, body, **parsers):
        """What the server would answer."""
        call = service_of(self.encoder, **parsers).routes[route](body)
        return call.response((i, piece) for i, pieces in enumerate(self.run(call.requests)) for piece in pieces)

    def run(self, requests):
        """As over Ray, a request runs on for a step after the one that completes a stop string."""
        tokenizer = self.encoder.tokenizer.backend_tokenizer
        outputs = defaultdict(list)
        running = {each.id: OutputProcessor(tokenizer, each) for each in requests}
        steps = []
        ended = []
        for request in requests:
            self.executor.add(request)
        while steps := steps + self.executor.next_steps():
            self.executor.complete(pending := steps.pop(0), self.workers.run(pending))
            while ended:
                self.scheduler.abort(ended.pop())
            for output in self.scheduler.outputs.take():
                if processor := running.get(output.request_id):
                    ended += [output.request_id] * processor.process(output)
                    outputs[output.request_id].append(output)
                    if output.finish_reason:
                        del running[output.request_id]
        assert not (running or self.scheduler.requests)
        return [[piece_of(request, output) for output in outputs[request.id]] for request in requests]

    def generate(self, prompts, params):
        return [join(pieces) for pieces in self.stream(prompts, params)]

    def one(self, prompt, **params):
        return self.generate([prompt], SamplingParams(**{"temperature": 0, "seed": 0} | params))[0]


def answer(output):
    """All that speculation may not change."""
    return output.token_ids, output.text, output.finish_reason, output.logprobs, output.prompt_logprobs
