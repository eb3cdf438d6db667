"""Stand-ins for the workers whose KV cache holds a hash of the prefix in each slot and checks every read."""

import itertools

from rayspec.protocol import BLOCK_SIZE, Draft, DraftJob, DraftReply, Logprob, Verdict, VerifyReply

VOCABULARY = 40
END = 0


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
    def __init__(self, blocks, positions):
        self.slots = [[None] * BLOCK_SIZE for _ in range(blocks)]
        self.positions = positions

    def run(self, tokens, start, table):
        """Check the slots before `start`, write the rest, and return every prefix's hash."""
        assert start < len(tokens) <= self.positions
        hashes = prefix_hashes(tokens)
        for position, value in enumerate(hashes):
            block = self.slots[table[position // BLOCK_SIZE]]
            if position < start:
                assert block[position % BLOCK_SIZE] == value, f"position {position} holds another prefix's KV"
            block[position % BLOCK_SIZE] = value
        return hashes


class FakeWorkers:
    def __init__(self, limits, random, accuracy):
        self.target = FakeCache(limits.blocks, limits.max_positions)
        self.drafter = FakeCache(limits.blocks, limits.draft_positions)
        self.random, self.accuracy = random, accuracy

    @staticmethod
    def prefixes(ticket):
        """What each item's cache must hold. Take this when the job is sent."""
        pairs = zip(ticket.requests, ticket.job.items, strict=True)
        return [(request.tokens + request.proposal)[: item.segment.start] for request, item in pairs]

    def run(self, job, prefixes):
        pairs = list(zip(job.items, prefixes, strict=True))
        if isinstance(job, DraftJob):
            return DraftReply([self.draft(*pair) for pair in pairs], 0.01)
        return VerifyReply([self.verify(*pair) for pair in pairs], 0.03)

    def draft(self, item, prefix):
        segment, draft = item.segment, Draft()
        tokens = prefix + segment.tokens
        hashes = self.drafter.run(tokens, segment.start, segment.block_table)
        while len(draft.tokens) < item.guesses and END not in draft.tokens:
            if draft.tokens:
                tokens = tokens + draft.tokens[-1:]
                hashes = self.drafter.run(tokens, len(tokens) - 1, segment.block_table)
            right = next_token(hashes[-1], item.sampling.seed)
            draft.tokens.append(right if self.random.random() < self.accuracy else self.random.randrange(VOCABULARY))
        return draft

    def verify(self, item, prefix):
        segment, tokens = item.segment, prefix + item.segment.tokens
        hashes = self.target.run(tokens, segment.start, segment.block_table)
        verdict = Verdict(label_logprobs=[Logprob(label, -1.0, {}) for label in item.labels])
        for position in range(len(tokens) - item.picks, len(tokens)):
            if verdict.tokens and verdict.tokens[-1] != tokens[position]:
                break
            verdict.tokens.append(next_token(hashes[position], item.sampling.seed))
        return verdict
