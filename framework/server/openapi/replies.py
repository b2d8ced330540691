"""The shapes of whole replies. Routes build plain dicts, and a test holds them to these."""

from typing import Any, Literal

from msgspec import Struct

from framework.config.server import Limits
from framework.frontend.choice import FinishReason

TokenEntry = tuple[float | None, int, str | None]  # a logprob, a token's id, and its text


class Error(Struct):
    message: str
    type: str
    param: str | None
    code: str | None = None


class ErrorReply(Struct):
    error: Error
    # Messages, and SGLang's control routes, each add their own.
    type: Literal["error"] = "error"
    success: bool = False
    message: str = ""
    error_message: str = ""
    loaded_adapters: dict[str, str] = {}


class Usage(Struct):
    prompt_tokens: int
    total_tokens: int
    completion_tokens: int = 0
    prompt_tokens_details: dict[str, int] = {}


class RankedToken(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason
    token_ids: list[int] = []
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[str, RankedToken] | None] = []


class _Generation(Struct):
    id: str
    created: int
    model: str
    usage: Usage
    metadata: dict[str, str]


class Completion(_Generation):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TokenScore(Struct):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: list["TokenScore"] = []


class ChatLogprobs(Struct):
    content: list[TokenScore]


class FunctionCall(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    type: Literal["function"]
    function: FunctionCall


class AssistantMessage(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason
    token_ids: list[int] = []


class ChatCompletion(_Generation):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    prompt_token_ids: list[int] = []
    prompt_logprobs: list[dict[str, RankedToken] | None] = []


class Embedding(Struct):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(Struct):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class _Scored(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    usage: Usage


class RankedDocument(Struct):
    index: int
    relevance_score: float
    document: dict[str, str] = {}


class Reranked(_Scored):
    results: list[RankedDocument]
    meta: dict[str, dict[str, int]]


class PairScore(Struct):
    object: Literal["score"]
    index: int
    score: float


class PairScores(_Scored):
    data: list[PairScore]


class Label(Struct):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classified(_Scored):
    data: list[Label]


class OutputPart(Struct):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: list[Any] = []
    logprobs: list[TokenScore] = []


class OutputItem(Struct):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    status: Literal["completed", "incomplete"]
    role: Literal["assistant"] = "assistant"
    content: list[OutputPart] = []
    summary: list[Any] = []
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class Response(Struct):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    error: None
    incomplete_details: dict[str, str | None] | None
    usage: ResponseUsage
    instructions: str | None
    previous_response_id: str | None
    max_output_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_logprobs: int
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any] | None
    metadata: dict[str, str]
    store: bool
    truncation: str
    background: bool
    completed_at: int = 0


class DeletedResponse(Struct):
    id: str
    object: Literal["response.deleted"]
    deleted: bool


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(Struct):
    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageReply(Struct):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: str
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Struct):
    input_tokens: int


class EncodeMeta(Struct):
    id: str
    prompt_tokens: int
    cached_tokens: int
    weight_version: str
    e2e_latency: float


class GenerateMeta(EncodeMeta):
    finish_reason: dict[str, Any]
    completion_tokens: int
    input_mean_logprob: float = 0.0
    input_token_logprobs: list[TokenEntry] = []
    output_token_logprobs: list[TokenEntry] = []
    input_top_logprobs: list[list[TokenEntry] | None] = []
    output_top_logprobs: list[list[TokenEntry] | None] = []
    input_token_ids_logprobs: list[list[TokenEntry] | None] = []
    output_token_ids_logprobs: list[list[TokenEntry] | None] = []
    routed_experts: str = ""
    routed_experts_shape: list[int] = []


class Generated(Struct):
    text: str
    output_ids: list[int]
    meta_info: GenerateMeta


class Encoded(Struct):
    embedding: list[float]
    meta_info: EncodeMeta


class Tokens(Struct):
    tokens: list[Any]
    count: int | list[int]
    max_model_len: int


class Texts(Struct):
    text: str | list[str]
    prompt: str | list[str]


class Model(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str = ""


class ModelList(Struct):
    object: Literal["list"]
    data: list[Model]


class ModelInfo(Struct):
    model_path: str
    tokenizer_path: str | None
    is_generation: bool
    weight_version: str
    model_type: str | None
    architectures: list[str] | None


class ServerInfo(Struct):
    model_path: str
    served_model_name: str
    tp_size: int
    pp_size: int
    dp_size: int
    context_length: int
    max_total_num_tokens: int
    max_running_requests: int
    paused: bool
    asleep: list[str]
    stats: dict[str, int]
    limits: Limits
    plan: dict[str, Any]


class Version(Struct):
    version: str


class Status(Struct):
    message: str
    status: Literal["ok"]


class ExpertCounts(Struct):
    counts: list[list[int]]
    placement: list[list[list[int]]]
    imbalance: float


class Rebalanced(Struct):
    imbalance_before: float
    imbalance_after: float


class LoadedAdapters(Struct):
    success: bool
    error_message: str
    loaded_adapters: dict[str, str]


class TrainingReply(Struct):
    success: bool
    message: str
    weight_version: str
    num_paused_requests: int = 0
    transfer_seconds: float = 0.0
    apply_seconds: float = 0.0
