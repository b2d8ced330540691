"""Random encoders of each family, against transformers and sentence-transformers."""

import pytest
import torch

from framework.errors import ConfigError
from framework.frontend.errors import RequestError
from tests.support.encoders import CONTEXT, ENCODERS, write_encoder
from tests.support.local import LocalService

QUERY = "When does the tide turn?"
TEXTS = ["Twice a day.", "", "A [PAD] or a [SEP] that is spelt.", "The moon pulls the sea. " * 3]
LONG = "The moon pulls the sea. " * 200
# Steps of several texts, and several steps.
SMALL_STEPS = f"scheduler.max_batch_tokens={CONTEXT + 30}"


def assert_close(found, expected, tolerance=1e-4):
    found, expected = (torch.as_tensor(each).float() for each in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def embed(service, texts, **fields):
    reply = service.post("/v1/embeddings", {"input": texts} | fields)
    return [each["embedding"] for each in reply["data"]]


def score(service, query, documents, **fields):
    reply = service.post("/v1/score", {"text_1": query, "text_2": documents} | fields)
    return [each["score"] for each in reply["data"]]


@torch.no_grad()
def logits_of(folder, *texts, **options):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(folder)(*texts, padding=True, **options)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    return model(**inputs.convert_to_tensors("pt")).logits


@pytest.mark.parametrize("family", ENCODERS)
def test_pairs_score_as_in_transformers(family, tmp_path):
    service = LocalService(write_encoder(family, tmp_path, labels=1), SMALL_STEPS)
    documents = [text or "?" for text in TEXTS]
    expected = logits_of(tmp_path, [QUERY] * len(documents), documents)[:, 0]
    assert expected.std() > 0.01
    assert_close(score(service, QUERY, documents, activation="none"), expected)
    assert_close(score(service, QUERY, documents), expected.sigmoid())

    queries, documents = [QUERY, LONG[:120], LONG[:90]], [LONG, QUERY, LONG[:130]]
    cut = logits_of(tmp_path, queries, documents, truncation=True)[:, 0]
    assert_close(score(service, queries, documents, truncate=True, activation="none"), cut)
    with pytest.raises(RequestError, match=r"text_2\[0\]: has .* send truncate=true"):
        score(service, queries, documents)


@pytest.mark.parametrize("family", ENCODERS)
def test_texts_are_labelled_as_in_transformers(family, tmp_path):
    names = dict(enumerate(["low", "high", "slack"]))
    pooling = {"classifier_pooling": "mean"} if family == "modernbert" else {}
    service = LocalService(write_encoder(family, tmp_path, labels=3, id2label=names, **pooling))
    data = service.post("/classify", {"input": TEXTS})["data"]
    expected = logits_of(tmp_path, TEXTS).softmax(-1)
    assert_close([each["probs"] for each in data], expected)
    assert [each["label"] for each in data] == [names[at] for at in expected.argmax(-1).tolist()]
    with pytest.raises(RequestError, match=r"cannot score pairs; it serves /classify$"):
        score(service, QUERY, TEXTS)


def save_embedder(source, folder, modes, *, further=(), include_prompt=True, **options):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    transformer = modules.Transformer(str(source))
    width = transformer.get_embedding_dimension()
    layers = [transformer, modules.Pooling(width, modes, include_prompt=include_prompt)]
    torch.manual_seed(0)
    made = {
        "dense": lambda: modules.Dense(width * len(modes), 24),
        "norm": lambda: modules.LayerNorm(24),
        "normalize": modules.Normalize,
    }
    layers += [made[name]() for name in further]
    model = SentenceTransformer(modules=layers, device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    ("family", "modes", "options"),
    [
        ("bert", ("mean",), {"further": ["normalize"]}),
        ("bert", ("cls", "max"), {"further": ["dense", "norm"], "default_prompt_name": "query"}),
        ("xlm-roberta", ("weightedmean", "lasttoken"), {"similarity_fn_name": "dot"}),
        ("modernbert", ("mean", "mean_sqrt_len_tokens", "max"), {"include_prompt": False}),
        ("qwen3", ("lasttoken",), {"further": ["dense", "normalize"]}),
        ("qwen3", ("mean", "max"), {"include_prompt": False}),
    ],
)
def test_f39_saved_modules_are_honoured(family, modes, options, checkpoints, tmp_path):
    from transformers import AutoTokenizer

    if family in ENCODERS:
        source, steps = write_encoder(family, tmp_path / "source"), SMALL_STEPS
    else:
        source, steps = tmp_path / "source", "scheduler.max_batch_tokens=16"
        source.mkdir()
        for name in ("config.json", "model.safetensors"):
            (source / name).symlink_to(checkpoints(family) / name)
        tokenizer = AutoTokenizer.from_pretrained(checkpoints(family), pad_token="<|eos|>")
        tokenizer.chat_template = None
        tokenizer.save_pretrained(source)
    prompts = {"query": "query: ", "document": "passage: "}
    model = save_embedder(source, tmp_path / "model", modes, prompts=prompts, **options)
    service, texts = LocalService(tmp_path / "model", steps), [text for text in TEXTS if text]
    assert_close(embed(service, texts), model.encode(texts))
    assert_close(embed(service, texts, prompt_name="query"), model.encode_query(texts))
    assert_close(embed(service, texts, input_type="document"), model.encode_document(texts))
    expected = model.similarity(model.encode_query([QUERY]), model.encode_document(texts))[0]
    assert_close(score(service, QUERY, texts), expected)
    if family in ENCODERS:
        assert_close(embed(service, [LONG], truncate=True), model.encode([LONG]))


@pytest.mark.parametrize(("per_document", "expected"), [(10, 30), (50, 40)])
def test_an_embedder_that_scores_takes_the_shorter_of_two_cuts(tmp_path, per_document, expected):
    body = {"text_1": LONG, "text_2": LONG, "truncate_prompt_tokens": 20}
    service = LocalService(write_encoder("bert", tmp_path))
    reply = service.post("/v1/score", body | {"max_tokens_per_doc": per_document})
    assert reply["usage"]["prompt_tokens"] == expected


def test_a_module_that_cannot_run_is_named(tmp_path):
    source = write_encoder("bert", tmp_path / "source")
    save_embedder(source, tmp_path / "model", ("mean",), further=["normalize"])
    listed = tmp_path / "model" / "modules.json"
    listed.write_text(listed.read_text().replace('.Normalize"', '.Router"'))
    with pytest.raises(ConfigError, match="lists Router"):
        LocalService(tmp_path / "model")
    (source / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}!{% endfor %}"
    )
    save_embedder(source, tmp_path / "templated", ("mean",))
    with pytest.raises(ConfigError, match="through the chat template"):
        LocalService(tmp_path / "templated")


@pytest.mark.parametrize("override", ["tp=2", "quant=w8a8_int8", "speculative=ngram"])
def test_what_an_encoder_cannot_do_is_refused(override, tmp_path):
    with pytest.raises(ConfigError, match=f"{override} is not for an encoder"):
        LocalService(write_encoder("bert", tmp_path), override)


def test_tasks_that_generate_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="task=eval needs a model that generates"):
        LocalService(write_encoder("bert", tmp_path), "task=eval")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["xlm-roberta", "modernbert"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 2e-2)])
def test_an_encoder_on_the_gpu(family, dtype, tolerance, tmp_path):
    """16 bits take the flash kernel, and end a GEMM with GELU."""
    folder, options = tmp_path / "ranker", ("device=cuda", f"dtype={dtype}", SMALL_STEPS)
    documents = [text or "?" for text in TEXTS]
    service = LocalService(write_encoder(family, folder, labels=1), *options)
    expected = logits_of(folder, [QUERY] * len(documents), documents)[:, 0]
    assert_close(score(service, QUERY, documents, activation="none"), expected, tolerance)
    folder = write_encoder(family, tmp_path / "embedder")
    on_gpu, on_cpu = (embed(LocalService(folder, *each), TEXTS) for each in (options, ()))
    assert_close(on_gpu, on_cpu, tolerance)
