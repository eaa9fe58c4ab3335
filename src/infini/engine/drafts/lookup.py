"""Drafts from the sequence itself: what followed the last time that it ended as it does now."""

import sys
import weakref

from infini.engine.answer import Answer
from infini.engine.drafts.policy import Policy, Proposal

_LEAST_CHANCE = 0.05


class Lookup:
    """A draft's grade is the number of tokens before it that match, less one."""

    guesses = (0.15, 0.3, 0.45, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.85, 0.9)
    cost_share = 0.0

    def __init__(self) -> None:
        self._texts = weakref.WeakKeyDictionary[Answer, str]()
        """A character for each token, since Python searches strings quickly."""

    def draft(self, proposals: list[Proposal], policy: Policy) -> None:
        longest = len(self.guesses)
        for proposal in proposals:
            tokens, text = proposal.answer.tokens, self._texts.get(proposal.answer, "")
            text += "".join([chr(token % sys.maxunicode) for token in tokens[len(text) :]])
            self._texts[proposal.answer] = text
            matched, following = latest_match(text, longest)
            if not matched:
                continue
            period = len(tokens) - following
            for count in range(proposal.limit):
                grade = min(matched + count, longest) - 1
                policy.add(proposal, tokens[following + count % period], grade)
                if proposal.chances[-1] < _LEAST_CHANCE:
                    break


def latest_match(text: str, longest: int) -> tuple[int, int]:
    """Returns the length of the longest end of the text, up to `longest`, that it also has earlier,
    and where the last such place ends."""
    matched, end = 0, len(text) - 1
    while matched < longest and (place := text.rfind(text[-matched - 1 :], 0, end)) >= 0:
        matched += 1
        end = place + matched
    return matched, end
