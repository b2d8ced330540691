"""A frontend over an engine that says what the test tells it to."""

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from framework.config.server import Limits
from framework.frontend.chat.dialect import Dialect
from framework.frontend.chat.template import load_templates
from framework.frontend.defaults import Defaults
from framework.frontend.frontend import Frontend
from framework.frontend.model import ServedModel
from framework.frontend.tokenizer import Tokenizer
from framework.protocol import Output, Progress, Ready, Reply, Stats, Submit
from tests.support.checkpoints import write_tokenizer

EOS_ID, VOCABULARY = 1, 352


class ScriptedEngine:
    healthy = True
    refusal = None  # of every operation

    def __init__(
        self, folder, template=None, tool_parser="auto", markers=(), special=True, **limits
    ):
        write_tokenizer(folder)
        backend = Backend.from_file(str(folder / "tokenizer.json"))
        backend.add_tokens([AddedToken(marker, special=special) for marker in markers])
        backend.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        dialect = Dialect(load_templates(folder, self.tokenizer, template), tool_parser, "auto")
        model = ServedModel(
            name="scripted",
            aliases=("alias",),
            vocabulary=VOCABULARY,
            hidden=8,
            has_experts=False,
            defaults=Defaults(),
            tokenizer=self.tokenizer,
            dialect=dialect,
            adapters={},
        )
        self.commands = []
        ready = Ready(pool_tokens=4096, max_len=4096, weight_bytes=0)
        self.frontend = Frontend(self, model, ready, Limits(**limits), 8, None)

    def send(self, command):
        self.commands.append(command)

    async def ask(self, operation):
        self.commands.append(operation)
        return Reply(0, self.refusal)

    @property
    def last(self):
        return [command for command in self.commands if isinstance(command, Submit)][-1]

    def step(self, tokens, finish=None, **fields):
        """Add tokens, or the tokens of a text, to the latest sequence."""
        ids = self.tokenizer.encode(tokens, False) if isinstance(tokens, str) else tokens
        self.frontend.on_progress(Progress([Output(self.last.id, ids, finish, **fields)], Stats()))
