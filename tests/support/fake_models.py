"""Stand-ins for the models, inside the real worker. A slot of their KV cache holds a hash of its prefix, and every
read is checked."""

import numpy as np

from rayspec.protocol import BLOCK_SIZE, ForwardBatch, Logprob, PassCost, flat_index
from rayspec.scheduler.executors import build_executor
from rayspec.scheduler.executors.pool import PoolExecutor
from rayspec.speculation.control.policies.policy import Speculation
from rayspec.speculation.proposers import PROPOSERS
from rayspec.speculation.proposers.draft_model import DraftModelProposer
from rayspec.speculation.proposers.passes import Children, MultiStepOutput
from rayspec.speculation.proposers.tree import CHILDREN
from rayspec.tools.simulation.workers import DeviceClock
from rayspec.workers.in_process import LocalWorkers
from rayspec.workers.pool import PoolWorker
from rayspec.workers.target import Sampled
from rayspec.workers.worker import Worker
from tests.support.fake_pages import fake_pages

VOCABULARY = 40
END = 0
PLAIN = PROPOSERS["draft_model"]

_WORDS = np.random.default_rng(0).integers(1, 2**48, (1000, VOCABULARY))  # by position and token
_SLOTS = np.arange(BLOCK_SIZE)


def executor_for(limits, clock=float, placement=None, rule=None, connector=None, **settings):
    """The draft model is dedicated if an overlap is named and no placement."""
    costs = PassCost(0.03, 0.001, 0, 0.1), PassCost(0.002, 0.0002, 0, 0.2) if limits.draft_positions else None
    speculation = Speculation(**settings)
    placement = placement or ("colocated" if speculation.overlap == "none" else "dedicated")
    return build_executor(limits, speculation, costs, clock, placement, rule, connector)


def prefix_hashes(tokens):
    return _WORDS[np.arange(len(tokens)), tokens].cumsum()


def next_token(prefix_hash, seed):
    return int(prefix_hash) // (int(seed) + 7) % VOCABULARY


def plain_decoding(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(prefix_hashes(tokens)[-1], request.sampling.seed))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def history(batch, rows, row):
    return batch.history(rows.slots[row]).tolist() + rows.drafted(row)


class FakeCache:
    def __init__(self, blocks, positions):
        self.blocks = np.full((blocks, BLOCK_SIZE, 2), -1)  # a token, and its prefix's hash
        self.positions = positions

    def run(self, inputs):
        """Write all, and then read every slot that a row sees, as attention would. Returns those slots, row by row."""
        cache = self.blocks.reshape(-1, 2)
        views = []
        sequences, offsets = flat_index(inputs.counts)
        tree_masks = 0 * offsets if inputs.tree_masks is None else inputs.tree_masks
        for sequence, offset, skipped in zip(sequences, offsets, tree_masks.tolist(), strict=True):
            own = inputs.starts[sequence] + offset
            slots = (inputs.block_tables[sequence, :, None] * BLOCK_SIZE + _SLOTS).ravel()[: own + 1]
            assert len(slots) == own + 1 <= self.positions
            views.append(np.delete(slots, [own - 1 - i for i in range(31) if skipped >> i & 1]) if skipped else slots)
        cache[[slots[-1] for slots in views], 0] = inputs.token_ids
        hashes = [prefix_hashes(cache[slots, 0]) for slots in views]
        cache[[slots[-1] for slots in views], 1] = [each[-1] for each in hashes]
        for slots, expected in zip(views, hashes, strict=True):
            assert (cache[slots, 0] >= 0).all(), "a slot was read before it was written"
            assert (cache[slots, 1] == expected).all(), "a slot holds another prefix's KV"
        return [cache[slots] for slots in views]


class FakeConnector:
    """Its copies wait for the target's next step, as real ones go behind the steps that are in flight."""

    def __init__(self):
        self.target = None
        self.executor = None
        self.saved = {}
        self.sent = {}
        self.loads = 0
        self._pending = []

    def save(self, request_id, blocks, hybrid_blocks):
        def save():
            self.saved[request_id] = (
                self.target.cache.blocks[blocks],
                self.target.hybrid_blocks.hybrid_blocks[hybrid_blocks],
            )

        self._later(save)

    def load(self, request_id, first, blocks, hybrid_blocks):
        def load():
            saved, self.target.hybrid_blocks.hybrid_blocks[hybrid_blocks] = self.saved.pop(request_id)
            self.target.cache.blocks[blocks] = saved[first : first + len(blocks)]
            self.loads += bool(blocks)

        self._later(load)

    def send(self, request_id):
        self.sent[request_id] = transfer = []
        self._later(lambda: transfer.append(self.saved.pop(request_id)))

    def discard(self, request_id):
        self._later(lambda: self.saved.pop(request_id))

    def catch_up(self, running=None):
        """Run the copies that were made before this step, or all."""
        while self._pending and running not in self._pending[0][0]:
            self._pending.pop(0)[1]()

    def _later(self, copy):
        self._pending.append((list(self.executor.in_flight["target"]), copy))


class FakeTarget:
    def __init__(self, limits, clock):
        self.cache = FakeCache(limits.blocks, limits.max_positions)
        self.clock = clock
        self.predict = None
        self.hybrid_blocks = fake_pages(limits)
        self.moves = 0

    def run(self, batch, work):
        self.clock.now += 0.03
        if work.device_tokens is not None:
            for tokens in work.inputs.token_ids, batch.tokens.data:
                ours = (tokens < 0) & (tokens >= -len(work.device_tokens))
                tokens[ours] = work.device_tokens[-1 - tokens[ours]]
        self.inputs = work.inputs
        held = self.cache.run(work.inputs)
        self.hybrid_blocks.run(work.inputs, [each[:, 1] for each in held])
        for row, at in enumerate(work.sample_at):
            assert held[at][:, 0].tolist() == history(batch, work.rows, row), "a row's history is not its context"
            assert len(held[at]) == work.rows.positions[row]
        hashes = [held[at][-1, 1] for at in work.sample_at]
        tokens = np.array([*map(next_token, hashes, batch.seeds[work.rows.slots])], np.int64)
        return Sampled(tokens, query_logprobs=[Logprob(query.token, -1.0, {}) for query in work.queries])

    def move(self, sources, destinations):
        cache = self.cache.blocks.reshape(-1, 2)
        slots = self.inputs.cache_slots()
        cache[slots[destinations]] = cache[slots[sources]]
        self.hybrid_blocks.move(self.inputs, sources, destinations)
        self.moves += len(sources)

    def skip(self):
        pass

    def predict_lengths(self, batch, advance):
        return self.predict and np.array([*map(self.predict, batch.prompt_length[advance.slots])], float)


class FakeDrafter:
    def __init__(self, limits, clock, random, accuracy):
        self.cache = FakeCache(limits.blocks, limits.draft_positions)
        self.clock = clock
        self.random = random
        self.accuracy = accuracy
        self.asynchronous = random.random() < 0.3

    def copy_blocks(self, copies):
        for source, destination in copies:
            self.cache.blocks[destination] = self.cache.blocks[source]

    def prefill(self, batch, slots, inputs, drafting):
        self.clock.now += 0.002
        self.held = self.cache.run(inputs)
        self.keep(inputs.counts.cumsum()[drafting] - 1)

    def mark(self, wait):
        ended = self.clock.now
        return lambda: self.clock.now - ended

    def keep(self, indices):
        self.held = [self.held[index] for index in indices]

    def draft(self, burst):
        inputs = burst.inputs
        shape = (burst.passes, len(burst.left))
        output = MultiStepOutput(np.zeros(shape, int), np.zeros(shape), np.zeros(shape), np.full(shape, -1))
        for number in range(burst.passes):
            going = number < burst.left
            if number or not burst.first:
                self.clock.now += 0.002
                tokens = output.tokens[number - 1] if number else inputs.token_ids
                held = self.cache.run(
                    ForwardBatch(tokens[going], inputs.starts + number, going.astype(int), inputs.block_tables)
                )
                self.held = [held.pop(0) if each else None for each in going]
            for row in going.nonzero()[0]:
                context = history(burst.batch, burst.rows, row) + output.tokens[:number, row].tolist()
                assert self.held[row][:, 0].tolist() == context, "the draft model's context is not the request's"
                assert len(context) == burst.rows.positions[row] + number
                right = next_token(self.held[row][-1, 1], burst.batch.seeds[burst.rows.slots[row]])
                other = self.random.randrange(VOCABULARY)
                first, second = (right, other) if self.random.random() < self.accuracy else (other, right)
                output.tokens[number, row] = first
                output.scores[number, row] = self.random.random() ** 0.3
                output.entropies[number, row] = self.random.random()
                output.runners_up[number, row] = second if second != first and burst.budget.runners_up else -1
        output.device_tokens = output.tokens.ravel() if burst.is_async else None
        return output

    def branch(self, leaves):
        count = len(leaves.parents)
        held = self.held
        if leaves.inputs:
            self.clock.now += 0.002
            self.held = self.held + (held := self.cache.run(leaves.inputs))
            assert all(np.array_equal(self.held[at], own[:-1]) for at, own in zip(leaves.parents, held, strict=True))
        children = Children(np.zeros((count, CHILDREN), int), np.zeros((count, CHILDREN)), np.zeros(count))
        for row in range(count):
            assert held[row][:, 0].tolist() == history(leaves.batch, leaves.rows, row), (
                "a leaf's context is not its path"
            )
            assert len(held[row]) == leaves.rows.positions[row]
            right = next_token(held[row][-1, 1], leaves.batch.seeds[leaves.rows.slots[row]])
            tokens = self.random.sample([each for each in range(VOCABULARY) if each != right], CHILDREN)
            tokens.insert(0 if self.random.random() < self.accuracy else self.random.randint(1, CHILDREN), right)
            children.tokens[row] = tokens[:CHILDREN]
            children.entropies[row] = self.random.random()
            children.scores[row] = self.random.random() ** 0.3 * 0.4 ** np.arange(CHILDREN)
        return children


def fake_drafter(limits, clock, random, accuracy, worker=None):
    worker = worker or Worker(limits.num_slots, limits.blocks * BLOCK_SIZE, clock)
    runner = FakeDrafter(limits, clock, random, accuracy)
    worker.drafter = DraftModelProposer(runner, limits.blocks, limits.draft_positions)
    return worker


class FakePool:
    """Stands in for a worker, and drafts on a pool's worker as one of its clients."""

    def __init__(self, pool, client):
        self.pool = pool
        self.client = client
        self.drafter = pool._worker.drafter

    def draft(self, step):
        return self.pool.draft([(self.client, step)])[0]

    def apply(self, update):
        self.pool.apply(self.client, update)


def fake_pool(limits, clock, random, accuracy):
    worker = fake_drafter(limits, clock, random, accuracy, Worker(limits.blocks, limits.blocks * BLOCK_SIZE, clock))
    return PoolWorker(worker, limits.blocks)


def fake_workers(executor, random, accuracy=1, clock=None):
    """Workers in the places that the executor expects them."""
    limits = executor.scheduler.limits
    clock = clock or DeviceClock()
    target = Worker(limits.num_slots, limits.blocks * BLOCK_SIZE, clock)
    target.target = FakeTarget(limits, clock)
    colocated = executor.draft_mirror is executor.scheduler.target_mirror
    if isinstance(executor, PoolExecutor):
        return LocalWorkers(target, FakePool(fake_pool(limits, clock, random, accuracy), "only"))
    return LocalWorkers(target, fake_drafter(limits, clock, random, accuracy, target if colocated else None))


def assert_all_free(executor, workers):
    """No block is held, once the draft model's worker has heard of the last requests' end."""
    cache = executor.scheduler.kv.cache
    assert cache.num_free == cache.size, "the target's blocks leaked"
    hybrid_blocks = executor.scheduler.limits.hybrid_blocks
    assert not hybrid_blocks or cache.hybrid_pool.num_free == hybrid_blocks, "the target's hybrid blocks leaked"
    assert not executor.scheduler.kv.num_swapped, "swap space leaked"
    workers.drafter.apply(executor.draft_mirror.update(np.zeros(0, int)))
    assert workers.drafter.drafter.cache.group.usage == 0, "the draft model's blocks leaked"
