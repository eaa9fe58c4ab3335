"""Which pages of the KV cache are in use, and which hold a known prefix. It touches no tensor."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Reversible, Sequence


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and, through the previous page's key, all before them."""
    return hashlib.sha256(previous + array("q", tokens).tobytes()).digest()


class BlockPool:
    """A page is in use, or idle with a key by which it can be shared again, or free.

    A page has a key only while its contents are whole. An interrupt may leave the rest of the
    state inconsistent, and `release_all` rebuilds that from the keys.
    """

    def __init__(self, size: int, kept: int) -> None:
        """A page takes memory once it is written, so with more than `kept` idle pages, the pool
        reuses those before it touches another."""
        self.size, self._kept = size, kept
        self.touched = 0
        self._by_key: dict[bytes, int] = {}
        self.release_all()

    def release_all(self) -> None:
        self._users = Counter[int]()
        self._keys = {page: key for key, page in self._by_key.items()}
        self._idle = OrderedDict.fromkeys(reversed(self._keys))
        self._free = [page for page in range(self.touched) if page not in self._keys]

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def is_in_use(self, page: int) -> bool:
        return page in self._users

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] += 1

    def take(self) -> int:
        """Returns a page to write to. One must be available."""
        if self._free:
            page = self._free.pop()
        elif len(self._idle) > self._kept or self.touched == self.size:
            page, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(page)]
        else:
            page = self.touched
            self.touched += 1
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offers a page that has been written in full, unless another has the same contents."""
        if self._by_key.setdefault(key, page) == page:
            self._keys[page] = key

    def release(self, pages: Reversible[int]) -> None:
        """A sequence's last pages will be reused first, as they are useless without the others."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._keys:
                    self._idle[page] = None
                else:
                    self._free.append(page)
