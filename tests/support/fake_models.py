"""Stand-ins for the workers whose KV cache holds a hash of the prefix in each slot and checks every read."""

import itertools

from rayspec.protocol import BLOCK_SIZE, Draft, DraftJob, DraftReply, Logprob, Verdict, VerifyReply
from rayspec.protocol.runs import Run, still_going
from rayspec.scheduling.costs import PassCost
from rayspec.scheduling.policies.policy import Speculation
from rayspec.scheduling.rsd import GuidedScheduler
from rayspec.scheduling.scheduler import Scheduler
from rayspec.scheduling.speculator import Speculator, possible_overlaps

VOCABULARY = 40
END = 0


def scheduler_for(limits, clock=float, guided=None, **settings):
    """`guided` is how to decode tokens, and whether the target scores."""
    draft = PassCost(0.002, 0.0002, 0, 0.2) if limits.draft_positions else None
    overlaps = possible_overlaps(not guided, limits.drafter)
    speculator = Speculator(Speculation(**settings), PassCost(0.03, 0.001, 0, 0.1), draft, overlaps)
    return GuidedScheduler(limits, speculator, clock, *guided) if guided else Scheduler(limits, speculator, clock)


def prefix_hashes(tokens):
    return list(itertools.accumulate(tokens, lambda so_far, token: hash((so_far, token)), initial=1))[1:]


def next_token(prefix_hash, seed):
    return hash((prefix_hash, seed)) % VOCABULARY


def plain_decoding(submission):
    tokens = list(submission.prompt)
    for _ in range(submission.max_tokens):
        tokens.append(next_token(prefix_hashes(tokens)[-1], submission.sampling.seed))
        if tokens[-1] in submission.sampling.stop_token_ids:
            break
    return tokens[len(submission.prompt) :]


class FakeCache:
    """A slot holds its token and its prefix's hash. A pass reads every earlier slot, as attention would."""

    def __init__(self, blocks, positions):
        self.blocks = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.positions = positions

    def run(self, segment):
        """The sequence that the cache and the segment make, and every prefix's hash."""
        places = [divmod(position, BLOCK_SIZE) for position in range(segment.start + len(segment.tokens))]
        assert segment.tokens and len(places) <= self.positions
        held = [self.blocks[segment.block_table[block]][slot] for block, slot in places[: segment.start]]
        assert None not in held, "a slot was read before it was written"
        tokens = [token for token, _ in held] + segment.tokens
        hashes = prefix_hashes(tokens)
        assert [value for _, value in held] == hashes[: segment.start], "a slot holds another prefix's KV"
        for position, (block, slot) in list(enumerate(places))[segment.start :]:
            self.blocks[segment.block_table[block]][slot] = tokens[position], hashes[position]
        return tokens, hashes


class FakeWorkers:
    def __init__(self, limits, random, accuracy):
        self.target = FakeCache(limits.blocks, limits.max_positions)
        self.drafter = FakeCache(limits.blocks, limits.draft_positions)
        self.random, self.accuracy = random, accuracy

    def run(self, job):
        if isinstance(job, DraftJob):
            drafts = self.draft(job)
            return DraftReply(drafts, 0.002 * (1 + max(len(draft.tokens) for draft in drafts)))
        return VerifyReply([self.verify(item) for item in job.items], 0.03)

    def draft(self, job):
        for source, destination in job.copies:
            self.drafter.blocks[destination] = list(self.drafter.blocks[source])
        drafts, going, hashes = [Draft() for _ in job.items], [], {}
        for item, draft in zip(job.items, drafts, strict=True):
            tokens, hashes[id(draft)] = self.drafter.run(item.segment)
            if item.guesses:
                going.append(Run(item, item.sampling, draft))
                assert item.history in (None, tokens), "the drafter's context is not the request's"
        while going:
            for run in going:
                right, other = (
                    next_token(hashes[id(run.draft)][-1], run.sampling.seed),
                    self.random.randrange(VOCABULARY),
                )
                first, second = (right, other) if self.random.random() < self.accuracy else (other, right)
                second = (second if second != first else -1) if job.runners_up else None
                run.extend(job.rule, first, self.random.random() ** 0.3, self.random.random(), second)
            going = still_going(going, job.rule)
            for run in going:
                _, hashes[id(run.draft)] = self.drafter.run(run.segment())
        return drafts

    def verify(self, item):
        tokens, hashes = self.target.run(item.segment)
        verdict = Verdict(label_logprobs=[Logprob(label, -1.0, {}) for label in item.labels])
        for position in range(len(tokens) - item.picks, len(tokens)):
            if verdict.tokens and verdict.tokens[-1] != tokens[position]:
                break
            verdict.tokens.append(next_token(hashes[position], item.sampling.seed))
        return verdict
