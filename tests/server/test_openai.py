"""The official client against the real server. Its typed models must accept every reply."""

import math

import openai
import pytest
import torch
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from tests.support.server import SMOLLM2

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # says the client of completions
FRUIT = [{"role": "user", "content": "Name a fruit."}]


def validated(kind, reply):
    """The client builds its models without checking them, so this checks."""
    return kind.model_validate(reply.to_dict())


def chat(server, messages=FRUIT, **options):
    reply = server.client.chat.completions.create(model=server.model, messages=messages, **options)
    if options.get("stream"):
        return [validated(ChatCompletionChunk, chunk) for chunk in reply]
    return validated(ChatCompletion, reply)


def complete(server, prompt, **options):
    reply = server.client.completions.create(model=server.model, prompt=prompt, **options)
    if not options.get("stream"):
        return validated(Completion, reply)
    chunks = list(reply)
    for chunk in chunks:
        # The type has no room for the null finish_reason that OpenAI itself streams.
        data = chunk.to_dict()
        ended = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in data["choices"]]
        Completion.model_validate(data | {"choices": ended})
    return chunks


def prompt_ids(server, messages, **fields):
    extra = {"return_token_ids": True, **fields}
    return chat(server, messages, max_tokens=1, extra_body=extra).prompt_token_ids


def test_a_streamed_conversation_with_the_default_model(smol):
    assert [validated(Model, model).id for model in smol.client.models.list()] == [SMOLLM2]
    assert smol.client.models.retrieve(SMOLLM2).id == SMOLLM2
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = chat(smol, messages, stream=True, temperature=0)
    answer = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert "Paris" in answer and "<|im_end|>" not in answer
    assert len(chunks) > 2 and chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]

    messages += [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": "And what is the capital of Italy?"},
    ]
    reply = chat(smol, messages, temperature=0, max_completion_tokens=16)
    assert "Rome" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens >= 32


def test_f10_chat_ids_are_those_of_transformers(smol):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    expected = tokenizer.apply_chat_template(FRUIT, add_generation_prompt=True)["input_ids"]
    assert prompt_ids(smol, FRUIT) == expected
    assert smol.ok("/tokenize", {"messages": FRUIT})["tokens"] == expected
    begun = [*FRUIT, {"role": "assistant", "content": "An"}]
    expected = tokenizer.apply_chat_template(begun, continue_final_message=True)["input_ids"]
    assert prompt_ids(smol, begun, continue_final_message=True) == expected


def test_f10_without_a_template_only_chat_is_refused(guarded):
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        chat(guarded)
    assert complete(guarded, "Hi", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_f11_text_parts_are_text(tiny, role):
    def ids(content, role=role):
        return prompt_ids(tiny, [{"role": role, "content": content}])

    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "fruit."}]
    assert ids(parts[:1]) == ids("Name a", role.replace("developer", "system"))
    assert ids(parts) == ids("Name a\nfruit.")


def test_f11_an_image_is_refused_and_not_fetched(tiny):
    missing_before = tiny.metrics().get("http_errors_total:404", 0)
    image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{tiny.port}/cat.png"}}
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\].*vision tower"):
        chat(tiny, [{"role": "user", "content": [image]}])
    assert tiny.metrics().get("http_errors_total:404", 0) == missing_before


@pytest.mark.parametrize("call", [complete, chat])
def test_f8_stream_endings_and_counts(tiny, call):
    prompt = FRUIT if call is chat else "Once upon"
    options = {"n": 2, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    *chunks, last = call(
        tiny, prompt, stream=True, stream_options={"include_usage": True}, **options
    )
    ends = [
        (c.index, c.finish_reason) for chunk in chunks for c in chunk.choices if c.finish_reason
    ]
    assert sorted(ends) == [(0, "length"), (1, "length")]
    assert all(chunk.usage is None for chunk in chunks)
    assert last.choices == [] and last.usage.completion_tokens == 10
    assert last.usage.prompt_tokens == call(tiny, prompt, max_tokens=1).usage.prompt_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_batched_prompts_keep_their_order_and_seeds_repeat(tiny):
    prompts, options = ["One", "Two two"], {"seed": 11, "extra_body": {"return_token_ids": True}}
    together = complete(tiny, prompts, n=2, **options).choices
    assert [choice.index for choice in together] == [0, 1, 2, 3]
    assert together[0].token_ids != together[1].token_ids
    for prompt, choice in zip(prompts, together[::2], strict=True):
        assert complete(tiny, prompt, **options).choices[0].token_ids == choice.token_ids
    as_ids = [choice.prompt_token_ids for choice in together[::2]]
    chunks = complete(tiny, as_ids, n=2, stream=True, **options)
    for choice in together:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert own[0].prompt_token_ids == choice.prompt_token_ids
        assert [token for c in own for token in c.token_ids] == choice.token_ids
        assert "".join(c.text for c in own) == choice.text


def test_f15_unseeded_copies_differ(tiny):
    assert len({tiny.complete("Hi", ignore_eos=True)["text"] for _ in range(8)}) > 1


def test_chat_logprobs_match_transformers(tiny, reference):
    extra = {"return_token_ids": True, "ignore_eos": True}
    options = {"max_tokens": 6, "seed": 3, "logprobs": True, "top_logprobs": 3, "extra_body": extra}
    reply = chat(tiny, **options)
    (choice,) = reply.choices
    rows = reference(reply.prompt_token_ids + choice.token_ids).logprobs[-7:-1]
    for entry, token, row in zip(choice.logprobs.content, choice.token_ids, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        top = [each.logprob for each in entry.top_logprobs]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelt.decode(errors="replace") == choice.message.content
    _, *chunks = chat(tiny, stream=True, **options)
    streamed = [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert streamed == [entry.token for entry in choice.logprobs.content]


def test_completion_logprobs_and_offsets(smol):
    (choice,) = complete(smol, "One, two,", max_tokens=4, temperature=0, logprobs=2).choices
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text == " three, four,"
    assert scores.text_offset == [0, 6, 7, 12]
    assert [max(top.values()) for top in scores.top_logprobs] == scores.token_logprobs


@pytest.mark.parametrize("encoding", ["float", openai.omit])  # the client's own choice is base64
@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_embeddings_match_transformers(tiny, reference, encoding, pooling):
    inputs = [list(range(5, 150)), [7, 8]]
    reply = tiny.client.embeddings.create(
        model=tiny.model, input=inputs, encoding_format=encoding, extra_body={"pooling": pooling}
    )
    assert validated(CreateEmbeddingResponse, reply).usage.prompt_tokens == 147
    for ids, entry in zip(inputs, reply.data, strict=True):
        hidden = reference(ids).hidden_states[-1][0]
        pooled = hidden[-1] if pooling == "last" else hidden.mean(0)
        torch.testing.assert_close(
            torch.tensor(entry.embedding), pooled / pooled.norm(), atol=1e-4, rtol=0
        )


def test_shortened_embeddings_have_unit_length(tiny):
    (entry,) = tiny.client.embeddings.create(model=tiny.model, input="Hi", dimensions=8).data
    assert len(entry.embedding) == 8 and math.hypot(*entry.embedding) == pytest.approx(1)


def test_errors_reach_the_client_as_its_own_types(tiny, guarded):
    with pytest.raises(openai.NotFoundError) as caught:
        tiny.client.completions.create(model="gpt-4o", prompt="Hi")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as caught:
        chat(tiny, [{"role": "user", "content": "a" * 9000}])
    assert caught.value.code == "context_length_exceeded" and caught.value.request_id
    with pytest.raises(openai.AuthenticationError):
        guarded.client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(("count", "code"), [(-1, None), (10**6, "context_length_exceeded")])
def test_only_too_many_max_tokens_overflow_the_context(tiny, count, code):
    with pytest.raises(openai.BadRequestError) as caught:
        tiny.client.completions.create(model=tiny.model, prompt="Hi", max_tokens=count)
    assert (caught.value.code, caught.value.param) == (code, "max_tokens")


def test_harmless_fields_are_accepted(tiny):
    assert chat(tiny, max_tokens=1, user="me", metadata={"a": "b"}, store=False).choices
