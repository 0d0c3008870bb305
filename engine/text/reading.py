"""Turns texts into tokens, in steps whose work is bounded by the tokens that the model takes, not by the texts."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING

from engine.errors import InvalidInput, TooLarge
from engine.ir.dtypes import Array
from engine.text.tokenizer import Tokenizer, share_room
from engine.text.windows import windows

if TYPE_CHECKING:
    from engine.text.splitter import Piece

Text = str | tuple[str, str]
"""A text, or a pair such as a query and a document."""

_STEP_CHARACTERS, _INSTANT_CHARACTERS = 16 << 10, 320
_DECOMPOSED_CHARACTERS = 3  # What a normalizer may make of one that is not ASCII.
_LONGEST_DOCUMENT = 32_768  # In tokens, for one that is read in windows.
_TEXT_COSTS_CHARACTERS = 32  # What handling a text costs, however short it is.
_USUAL_CHARACTERS_PER_TOKEN = 16  # Far more than any language needs.
_MOST_CHARACTERS_PER_TOKEN = 64
_LEAST_REACH = 64 << 10
_SMALLEST_WINDOW_SHARE = 4  # A query may take three quarters of the room.
_OVERLAP_SHARE = 4
_TO_TRUNCATE = 'Shorten it, or let it be cut: set "truncate" in the request, or in the options of the upload.'

Ids = Mapping[str, list[int]]
"""Tokens by text, so that a query is read once for all its documents."""


@dataclass(frozen=True, slots=True)
class Tokens:
    """One text, or one window of it, ready to run."""

    ids: Array
    types: Array
    is_cut: bool = False
    unpooled: int = 0
    """How many of the first tokens pooling leaves out."""
    source: int = 0
    """The position of its text among those that were read together."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Documents:
    """How the second text of each pair is read for reranking: in windows, unless it is to be cut."""

    max_tokens: int | None = None
    """Only this many of its first tokens count."""
    max_windows: int | None = None


@dataclass(frozen=True)
class Reader:
    """For one request."""

    tokenizer: Tokenizer
    max_tokens: int
    truncate: bool
    prompt: str
    pools_prompt: bool
    lowercases: bool
    cuts_left: bool
    documents: Documents | None
    threads: int = 1

    def steps(self, texts: Sequence[Text], per_source: int = 1) -> Iterator[list[Tokens]]:
        """What each step has finished, in order. A step within a long document finishes nothing.

        `per_source` of the texts in a row were made from one of the caller's, whose position they all get.
        """
        unpooled = 0
        if self.prompt and not self.pools_prompt:
            unpooled = len(self.tokenizer.single.ids[0]) + len(self._split([self.prompt])[0])
        firsts: Ids = {}
        for placed in _portions(texts):
            portion = [(at // per_source, parts) for at, parts in placed.items()]
            firsts = self._enough_of({parts[0]: at for at, parts in portion}, self.prompt, firsts)
            if singles := self._singles(portion, firsts, unpooled):
                yield singles
                continue
            seconds = yield from self._seconds({text: at for at, parts in portion for text in parts[1:]})
            found = []
            for at, (first, *second) in portion:
                parts = [firsts[first], *(seconds[text] for text in second)]
                for window in self._windows(parts, at) if self.documents and not self.truncate else [parts]:
                    found.append(self._fitted(window, at, unpooled))
            yield found

    def is_instant(self, texts: Sequence[Text]) -> bool:
        """Whether reading them takes about as long as a hand-over to another thread, and at worst a millisecond."""
        costs = (
            (len(self.prompt) + cost) * (1 if all(map(str.isascii, parts)) else _DECOMPOSED_CHARACTERS)
            for parts, cost in _with_costs(texts)
        )
        return self.tokenizer.is_predictable and all(
            total < _INSTANT_CHARACTERS for total in accumulate(costs)
        )

    def pieces(self, text: str, at: int) -> Generator[list[Tokens], None, list["Piece"]]:
        """A whole text's tokens, with where each lies in it. It yields nothing, once for each segment."""
        found: list[Piece] = []
        start, longest = 0, max(_LONGEST_DOCUMENT, self.max_tokens)
        while start < len(text):
            if start >= _reach(longest):
                raise _too_sparse(at, start, len(found))
            end, words = _segment_end(text, start, _STEP_CHARACTERS), found[-1][-1] + 1 if found else 0
            found += [
                (number, token, start + first, start + last, words + word)
                for number, token, first, last, word in self.tokenizer.call("pieces", text[start:end])
            ]
            if len(found) > longest:
                raise TooLarge(f"text {at} has more than {longest:,} tokens. Split it.")
            start = end
            yield []
        return found

    def _singles(self, portion: Sequence[tuple[int, Sequence[str]]], ids: Ids, unpooled: int) -> list[Tokens]:
        """The usual portion, all at once. Empty if it has a pair, or a text that is to be cut or refused."""
        template, found = self.tokenizer.single, [ids[parts[0]] for _, parts in portion if len(parts) == 1]
        if (
            len(found) < len(portion)
            or not all(found)
            or max(map(len, found)) + template.length > self.max_tokens
        ):
            return []
        filled = zip(portion, template.fill_each(found), strict=True)
        return [Tokens(ids, types, False, unpooled, at) for (at, _), (ids, types) in filled]

    def _seconds(self, texts: Mapping[str, int]) -> Generator[list[Tokens], None, Ids]:
        most = self.documents.max_tokens if self.documents else None
        if self.documents and (not self.truncate or (most and self.cuts_left)):
            return (yield from self._whole(texts, self.documents))
        return {text: ids[:most] for text, ids in self._enough_of(texts, "", {}).items()}

    def _enough_of(self, texts: Mapping[str, int], prompt: str, known: Ids) -> Ids:
        """A very long text is read only until it has given twice the tokens that the model takes.

        The word that is broken off lies far beyond those, so they are the ones that the whole text gives.
        """
        ids = {text: known[text] for text in texts if text in known}
        unread = [text for text in texts if text not in known]
        characters, reach = self.max_tokens * _USUAL_CHARACTERS_PER_TOKEN, _reach(self.max_tokens)
        while unread:
            part = slice(-characters, None) if self.cuts_left else slice(characters)
            ids.update(
                zip(unread, self._split([(prompt + text[part])[part] for text in unread]), strict=True)
            )
            unread = [
                text
                for text in unread
                if len(prompt) + len(text) > characters and len(ids[text]) < 2 * self.max_tokens
            ]
            if unread and characters == reach:
                raise _too_sparse(texts[unread[0]], reach, len(ids[unread[0]]))
            characters = min(4 * characters, reach)
        return ids

    def _whole(self, texts: Mapping[str, int], documents: Documents) -> Generator[list[Tokens], None, Ids]:
        """Each document as far as it counts. A long one is read a segment at a time."""
        longest = max(_LONGEST_DOCUMENT, self.max_tokens)
        wanted = min(documents.max_tokens or longest + 1, longest + 1)
        if documents.max_windows and not self.truncate:
            wanted = min(wanted, documents.max_windows * self.max_tokens)
        size = max(_STEP_CHARACTERS, self.max_tokens * _USUAL_CHARACTERS_PER_TOKEN)
        ends = {text: _segment_end(text, 0, size) for text in texts}
        found = dict(zip(texts, self._split([text[:end] for text, end in ends.items()]), strict=True))
        for text, ids in found.items():
            start = ends[text]
            while start < len(text) and len(ids) < wanted:
                if start >= _reach(wanted):
                    raise _too_sparse(texts[text], start, len(ids))
                yield []
                end = _segment_end(text, start, size)
                ids.extend(*self._split([text[start:end]]))
                start = end
            del ids[wanted:]
            if len(ids) > longest:
                raise TooLarge(
                    f"document {texts[text]} has more than {longest:,} tokens. Split it, or set "
                    '"max_tokens_per_doc" to at most that, which scores only its start.'
                )
        return found

    def _windows(self, parts: list[list[int]], at: int) -> list[list[list[int]]]:
        """The whole query, with each window of the document."""
        assert self.documents is not None
        (query, document), room = parts, self.max_tokens - self.tokenizer.pair.length
        size, smallest = room - len(query), max(room // _SMALLEST_WINDOW_SHARE, 1)
        if len(document) <= size:
            return [parts]
        if size < smallest:
            raise InvalidInput(
                f"the query has more than {room - smallest:,} tokens, which leaves too little room for document "
                f"{at} in the {self.max_tokens:,} that the model takes. {_TO_TRUNCATE}"
            )
        spans = windows(len(document), size, size // _OVERLAP_SHARE)[: self.documents.max_windows]
        return [[query, document[span]] for span in spans]

    def _fitted(self, parts: list[list[int]], at: int, unpooled: int) -> Tokens:
        template = self.tokenizer.pair if len(parts) > 1 else self.tokenizer.single
        lengths = [len(part) for part in parts]
        kept = share_room(lengths, self.max_tokens - template.length)
        if lengths != kept and not self.truncate:
            raise InvalidInput(
                f"text {at} has more than the {self.max_tokens:,} tokens that the model takes. {_TO_TRUNCATE}"
            )
        ids, types = template.fill(
            [
                part[len(part) - count :] if self.cuts_left else part[:count]
                for part, count in zip(parts, kept, strict=True)
            ]
        )
        if not len(ids):
            raise InvalidInput(f"text {at} has no tokens.")
        return Tokens(ids, types, lengths != kept, unpooled, at)

    def _split(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer.split(
            [text.lower() for text in texts] if self.lowercases else texts, self.threads
        )


def is_one_step(texts: Sequence[Text]) -> bool:
    return all(total < _STEP_CHARACTERS for total in accumulate(cost for _, cost in _with_costs(texts)))


def _portions(texts: Sequence[Text]) -> Iterator[dict[int, Sequence[str]]]:
    """The parts of each text by its position, a step's worth at a time."""
    portion: dict[int, Sequence[str]] = {}
    characters = 0
    for at, (parts, cost) in enumerate(_with_costs(texts)):
        portion[at] = parts
        if (characters := characters + cost) >= _STEP_CHARACTERS:
            yield portion
            portion, characters = {}, 0
    if portion:
        yield portion


def _with_costs(texts: Sequence[Text]) -> Iterator[tuple[Sequence[str], int]]:
    """Each text's parts, and their cost in characters. A query that repeats counts once."""
    query = None
    for at, text in enumerate(texts):
        if isinstance(text, str):
            yield (text,), _TEXT_COSTS_CHARACTERS + len(text)
            continue
        parts = _pair(text, at)
        yield parts, _TEXT_COSTS_CHARACTERS + sum(map(len, parts[1:] if parts[0] is query else parts))
        query = parts[0]


def _pair(text: Text, at: int) -> Sequence[str]:
    match text:
        case [str(), str()]:
            return text
    raise InvalidInput(f"text {at} is {text!r:.40}, which is neither a string nor a pair of them.")


def _reach(tokens: int) -> int:
    """The most characters that are read in search of this many tokens."""
    return max(tokens * _MOST_CHARACTERS_PER_TOKEN, _LEAST_REACH)


def _segment_end(text: str, start: int, size: int) -> int:
    """Before a space if there is one, where tokenizers part words anyway."""
    end = start + size
    space = text.rfind(" ", start + size // 2, end) if end < len(text) else -1
    return end if space < 0 else space


def _too_sparse(at: int, characters: int, tokens: int) -> TooLarge:
    return TooLarge(
        f"text {at} gave only {tokens:,} tokens in {characters:,} characters, which is as far as it is read. "
        "Remove its runs of white space or of unbroken letters, or shorten it."
    )
