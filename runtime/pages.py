"""Which KV pages belong to which sequence. Full pages are known by their content, and so are shared."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from placement.plan import PAGE_TOKENS


class PagePool:
    """Counts references. A full page that nobody holds stays cached until its room is needed."""

    def __init__(self, pages: int):
        self._references = [0] * pages
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._references[page] = 1
        return page

    def share(self, key: bytes) -> int | None:
        page = self._page_of.get(key)
        if page is not None:
            self._references[page] += 1
            self._idle.pop(page, None)
        return page

    def remember(self, page: int, key: bytes) -> None:
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def forget(self) -> None:
        self._blank += reversed(self._idle)
        for cache in (self._idle, self._page_of, self._key_of):
            cache.clear()


class PageTable:
    """One sequence's pages. `length` tokens of it are in them."""

    def __init__(self, pool: PagePool):
        self._pool = pool
        self.pages: list[int] = []
        self.length = 0
        self._keys: list[bytes] = []  # of each full page: a digest of every token up to its end

    def fork(self, tokens: Sequence[int]) -> None:
        """Start, while empty, from the full pages that any sequence left for a prefix of `tokens`."""
        while self.length + PAGE_TOKENS <= len(tokens):
            key = self._next_key(tokens)
            if (page := self._pool.share(key)) is None:
                return
            self.pages.append(page)
            self._keys.append(key)
            self.length += PAGE_TOKENS

    def missing_pages(self, more_tokens: int) -> int:
        return max(0, -(-(self.length + more_tokens) // PAGE_TOKENS) - len(self.pages))

    def reserve(self, more_tokens: int) -> None:
        self.pages += [self._pool.take() for _ in range(self.missing_pages(more_tokens))]

    def advance(self, tokens: Sequence[int], length: int) -> None:
        """Note that the first `length` of `tokens` are cached. What a step wrote past them is dropped."""
        self.length = length
        while (len(self._keys) + 1) * PAGE_TOKENS <= length:
            self._keys.append(self._next_key(tokens))
            self._pool.remember(self.pages[len(self._keys) - 1], self._keys[-1])
        self._truncate(-(-length // PAGE_TOKENS))

    def clear(self) -> None:
        self.length, self._keys = 0, []
        self._truncate(0)

    def _truncate(self, pages: int) -> None:
        while len(self.pages) > pages:  # last first, so that the cache loses ends before beginnings
            self._pool.release(self.pages.pop())

    def _next_key(self, tokens: Sequence[int]) -> bytes:
        start = len(self._keys) * PAGE_TOKENS
        page = array("i", tokens[start : start + PAGE_TOKENS]).tobytes()
        return hashlib.sha256(b"".join(self._keys[-1:]) + page).digest()
