"""Which grammar a chat's reply is held to."""

import hashlib
from collections.abc import Sequence
from functools import partial

import msgspec

from framework.frontend.chat.messages import Chat, Function
from framework.frontend.chat.reply import ReplyFormat
from framework.frontend.chat.reply_grammar import ReplyGrammar
from framework.frontend.errors import RequestError
from framework.frontend.grammars import Grammars
from framework.frontend.tokenizer import Tokenizer
from framework.protocol import Grammar

_LARGEST_BUDGET = 2**24  # no context is longer, so more is no limit


async def chat_grammar(
    chat: Chat,
    reply: ReplyFormat,
    functions: Sequence[Function],
    *,
    answer: Grammar | None,
    field: str,
    tokenizer: Tokenizer,
    grammars: Grammars,
) -> Grammar | None:
    """`answer` is the request's own grammar. It is widened to allow a thought and tool calls."""
    forced = chat.tool_choice not in ("auto", "none")
    strict = any(function.strict for function in functions)
    budget_field, budget = _thinking_budget(chat)
    if reply.thinking == "no":
        budget = None
    widens = answer and (functions or reply.thinking != "no")
    if not (forced or strict or widens or budget is not None):
        return answer
    writer = ReplyGrammar(reply, tokenizer.added_ids)
    if budget is not None and not writer.can_count_thought:
        problem = f"needs {reply.reasoning.end} to be a token, and this tokenizer has no such token"
        raise RequestError(budget_field, problem)
    if functions:
        field = "tools"
    elif not answer:
        field = budget_field
    grammars.check_size(field, msgspec.json.encode([f.parameters for f in functions]).decode())
    key = hashlib.sha256(msgspec.json.encode((reply, answer, functions, forced, budget))).digest()
    write = partial(writer.write, answer, functions, forced, budget)
    return await grammars.written(field, key, write)


def _thinking_budget(chat: Chat) -> tuple[str, int | None]:
    """The field that gives the budget, and the budget. As in vLLM, -1 is no limit."""
    field, budget = "thinking_budget", chat.thinking_budget
    if budget is None:
        field, budget = "thinking_token_budget", chat.thinking_token_budget
    elif chat.thinking_token_budget not in (None, budget):
        raise RequestError(field, "differs from thinking_token_budget: give one of them")
    if budget is not None and budget < -1:
        raise RequestError(field, f"must be a count of tokens, or -1 for no limit, not {budget}")
    return field, budget if budget is not None and 0 <= budget <= _LARGEST_BUDGET else None
