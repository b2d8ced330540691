"""What the frontend knows about the served model."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from framework.frontend.chat.dialect import Dialect
from framework.frontend.defaults import Defaults
from framework.frontend.errors import RequestError
from framework.frontend.escaping import Escaper
from framework.frontend.images.sources import Vision
from framework.frontend.scoring.abilities import Abilities
from framework.frontend.tokenizer import Tokenizer
from framework.tokenizer_files.bpe import NoTokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    name: str
    vocabulary: int
    hidden: int
    has_experts: bool
    reads_token_ids: bool = False  # in its layers, so embeddings alone are not enough
    defaults: Defaults
    tokenizer: Tokenizer | None
    dialect: Dialect | None  # None without a chat template
    adapters: dict[str, str] | None = None  # folders by name, at start-up; None: LoRA is off
    aliases: tuple[str, ...] = ()
    escape_special_tokens: bool = False
    abilities: Abilities = field(default_factory=Abilities)
    vision: Vision | None = None
    escaper: Escaper | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        if self.escape_special_tokens and self.tokenizer:
            object.__setattr__(self, "escaper", Escaper(self.tokenizer))

    @property
    def eos_ids(self) -> tuple[int, ...]:
        own = self.tokenizer.eos_id if self.tokenizer else None
        ids = self.defaults.eos_ids if own is None else (*self.defaults.eos_ids, own)
        return tuple(token for token in dict.fromkeys(ids) if 0 <= token < self.vocabulary)

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(field, "needs a tokenizer, and this model has none: use token ids")
        return self.tokenizer

    def chat_dialect(self) -> Dialect:
        self.tokenizer_for("messages")
        if self.dialect is None:
            problem = "this model has no chat template: use completions, or set model.chat_template"
            raise RequestError("messages", problem)
        return self.dialect

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer else b"token_id:%d" % token

    def token_text(self, token: int) -> str:
        """A token's name in logprobs. Part of a character is spelt as OpenAI spells it."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def find_tokenizer(folder: Path | None) -> Tokenizer | None:
    why = "the checkpoint has no tokenizer.json"
    try:
        if folder is not None:
            return Tokenizer(folder)
    except NoTokenizer as error:
        why = str(error)
    logger.warning("Prompts and replies are token ids: %s", why)
    return None
