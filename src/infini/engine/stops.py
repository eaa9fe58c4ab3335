"""Finds stop strings in a text that arrives in pieces."""

from collections import deque
from collections.abc import Iterable


class StopStrings:
    """An Aho-Corasick automaton, so that a character's cost depends on neither the number of the
    strings nor their length. A state is the longest end of the text that begins a string."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._children: list[dict[str, int]] = [{}]
        self.depths = [0]
        self.matches = [0]
        """For each state, the length of the longest string that ends there, or 0."""
        for string in strings:
            state = 0
            for depth, character in enumerate(string, 1):
                state = self._children[state].setdefault(character, len(self.depths))
                if state == len(self.depths):
                    self._children.append({})
                    self.depths.append(depth)
                    self.matches.append(0)
            self.matches[state] = len(string)
        self._fallbacks = [0] * len(self.depths)
        parents = deque(self._children[0].values())
        while parents:
            parent = parents.popleft()
            for character, child in self._children[parent].items():
                self._fallbacks[child] = fallback = self.after(self._fallbacks[parent], character)
                self.matches[child] = self.matches[child] or self.matches[fallback]
                parents.append(child)

    def after(self, state: int, character: str) -> int:
        while state and character not in self._children[state]:
            state = self._fallbacks[state]
        return self._children[state].get(character, 0)


class StopFilter:
    """Passes on the text before the first stop string, and holds back what may begin one."""

    def __init__(self, strings: StopStrings) -> None:
        self._strings, self._state = strings, 0
        self.held = ""
        self.has_stopped = False

    def would_stop(self, piece: str) -> bool:
        state = self._state
        for character in piece:
            state = self._strings.after(state, character)
            if self._strings.matches[state]:
                return True
        return False

    def push(self, piece: str) -> str:
        strings, text = self._strings, self.held + piece
        cut = len(text)
        for end, character in enumerate(piece, len(self.held) + 1):
            self._state = strings.after(self._state, character)
            if length := strings.matches[self._state]:
                cut, self.has_stopped = min(cut, end - length), True
        if self.has_stopped:
            self.held = ""
        else:
            cut -= strings.depths[self._state]
            self.held = text[cut:]
        return text[:cut]
