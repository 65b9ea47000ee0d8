"""What every tokenizer offers the chat formats, and the kind that is read from tokenizer.json."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from deltafin_pipe.readers.util.errors import InputError, ModelError
from deltafin_pipe.readers.util.textfiles import read_text


class Vocabulary(ABC):
    """Ordinary tokens, which spell text, and control tokens, which text never turns into."""

    def __init__(self, controls: dict[str, int], hidden: Iterable[int]) -> None:
        self.controls = controls
        self.spellings = {token: spelling for spelling, token in controls.items()}
        self.hidden = frozenset(hidden)  # Control tokens that even plain output leaves out.

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Ordinary tokens only, whatever the text spells."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """Empty for an id that has no token."""

    def encode_prompt(self, text: str) -> list[int]:
        """As `encode`, with whatever the tokenizer puts around a raw prompt."""
        return self.encode(text)

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        """Matches, and captures, a control token's spelling."""
        longest_first = sorted(self.controls, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class NoVocabulary(Vocabulary):
    """Stands in where a checkpoint has no tokenizer, so that it still runs on ids."""

    def __init__(self, missing: Path) -> None:
        super().__init__({}, ())
        self.missing = missing
        self.problem = f"{missing} is missing, so text cannot be encoded: add it, or give token ids"

    def encode(self, text: str) -> list[int]:
        raise InputError(self.problem)

    def token_bytes(self, token: int) -> bytes:
        return b""


def _byte_of_letter() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 upwards."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = itertools.count(0x100)
    return {chr(byte if byte in visible else next(stand_ins)): byte for byte in range(256)}


class JsonVocabulary(Vocabulary):
    """A byte-level BPE tokenizer.json."""

    def __init__(self, path: Path) -> None:
        from tokenizers import Tokenizer, decoders

        try:
            tokenizer = Tokenizer.from_str(read_text(path))
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{path} is damaged ({error}): download it again") from None
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise ModelError(f"{path} is not byte-level BPE: use the model's published tokenizer")
        added = tokenizer.get_added_tokens_decoder()
        # Qwen3 does not flag <think> or <tool_call> as special, yet they are structure.
        controls = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or re.fullmatch("<.+>", entry.content)
        }
        super().__init__(controls, (token for token, entry in added.items() if entry.special))
        self._added: dict[int, bytes] = {n: entry.content.encode() for n, entry in added.items()}
        self.strips_left = {token for token, entry in added.items() if entry.lstrip}
        self.strips_right = {token for token, entry in added.items() if entry.rstrip}
        tokenizer.add_special_tokens(list(controls))
        tokenizer.encode_special_tokens = True  # That is: encode their spellings as text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._byte_of = _byte_of_letter()

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def encode_prompt(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

    def token_bytes(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token]
        letters: str = (0 <= token < 2**32 and self._tokenizer.id_to_token(token)) or ""
        try:
            return bytes(self._byte_of[letter] for letter in letters)
        except KeyError:
            return letters.encode()
