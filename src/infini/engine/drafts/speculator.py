"""A step of decoding that checks drafts."""

from infini.engine.answer import Answer
from infini.engine.drafts.lookup import Lookup
from infini.engine.drafts.model import DraftModel
from infini.engine.drafts.policy import MOST_DRAFTS, Policy, Proposal
from infini.engine.results import Piece
from infini.engine.runner import Chunk, Runner
from infini.engine.sampler import Draw, Sampler
from infini.engine.scheduler import Job, Scheduler
from infini.models.weights import Array


class Speculator:
    def __init__(self, drafter: DraftModel | Lookup, runner: Runner, scheduler: Scheduler) -> None:
        self.drafter, self._runner, self._scheduler = drafter, runner, scheduler
        rows = min(runner.max_tokens, runner.max_sequences)
        self._policy = Policy(drafter.guesses, drafter.cost_share, rows)
        self._sampler = Sampler(runner.model.config.vocabulary, rows)
        self.checked = self.kept = 0
        """Counts of drafts."""

    def step(self, job: Job, answers: list[Answer]) -> list[Piece]:
        """Takes the job's running answers, which each have one token to compute.

        Returns nothing if some logits are not finite. That may be the fault of a wrong draft, so a
        plain step has to tell.
        """
        runner, proposals = self._runner, self._propose(job, answers)
        chunks, draws = [], []
        for proposal in proposals:
            answer, drafts = proposal.answer, proposal.tokens[: proposal.checked]
            new, length = [answer.tokens[-1], *drafts], len(answer.tokens) + len(drafts)
            chunks.append(Chunk(new, answer.computed, answer.pages, length))
            for tokens in (answer.tokens + drafts[:count] for count in range(len(new))):
                draws.append(Draw(answer.sampling, tokens, answer.prompt_length))
        started = runner.clock()
        runner.forward(chunks)
        logits = runner.logits(range(len(draws)))
        seconds = runner.clock() - started
        try:
            chosen = self._sampler.choose(logits, draws)
        except ValueError:
            return []
        pieces, first = [], 0
        for proposal in proposals:
            pieces += self._keep(job, proposal, chosen, logits, first)
            first += 1 + proposal.checked
        self._policy.learn(proposals, seconds)
        return pieces

    def _propose(self, job: Job, answers: list[Answer]) -> list[Proposal]:
        proposals = [Proposal(answer) for answer in answers]
        if self._policy.begin(len(answers)):
            for each in proposals:
                most = min(MOST_DRAFTS, each.answer.remaining - 1)
                each.limit = self._scheduler.make_room(job, each.answer, most)
            self.drafter.draft(proposals, self._policy)
            self._policy.choose(proposals)
        return proposals

    def _keep(
        self, job: Job, proposal: Proposal, chosen: list[int], logits: Array, first: int
    ) -> list[Piece]:
        """Appends the tokens of the rows from `first` on, until one is not its draft."""
        answer, pieces = proposal.answer, []
        for row, draft in enumerate([*proposal.tokens[: proposal.checked], None], first):
            pieces.append(answer.append(chosen[row], logits, row))
            if pieces[-1].finish_reason or chosen[row] != draft:
                break
        self._scheduler.complete([(answer, len(pieces))])
        if pieces[-1].finish_reason:
            self._scheduler.finish(job, answer)
        self.checked += proposal.checked
        self.kept += len(pieces) - 1
        return pieces
