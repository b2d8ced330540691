"""What a checkpoint has after its last layer: a language head, a classifier, or the modules of
sentence-transformers. It is the same for every family."""

from dataclasses import replace
from typing import Any, NoReturn

from framework.architecture.decoder import Architecture
from framework.errors import ConfigError
from framework.spec.model_config import ModelConfig
from framework.spec.pooler import MODULES, Mode, Pooler, ScoreActivation
from framework.spec.stack import Affine, LayerNorm

# From sentence-transformers' name to ours, and to the `pooling_mode_*` switch of older configs.
# Several modes are concatenated in this order.
MODES: dict[str, tuple[Mode, str]] = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
DENSE_ACTIVATIONS: dict[str, Any] = {
    "Identity": None,
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
INPUT_KEYS = ("processing_kwargs", "query_length", "document_length", "query_expansion")
SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "none", "Sigmoid": "sigmoid"}


def saved_class(config: ModelConfig) -> str:
    """The class of transformers that wrote the checkpoint, or ""."""
    return str(next(iter(config.get("architectures", ())), ""))


def is_classifier(config: ModelConfig) -> bool:
    return saved_class(config).endswith("ForSequenceClassification")


def classifier(config: ModelConfig, mode: Mode, *layers: Affine | LayerNorm) -> Pooler:
    """The last of `layers` has a row for each of `labels(config)`."""
    names = labels(config)
    activation = _score_activation(config, len(names))
    return Pooler(
        modes=(mode,), width=len(names), layers=layers, labels=names, activation=activation
    )


def labels(config: ModelConfig) -> tuple[str, ...]:
    named = {int(index): str(name) for index, name in config.get("id2label", {}).items()}
    count = len(named) or config.size("num_labels", default=2)
    return tuple(named.get(index, f"LABEL_{index}") for index in range(count))


def with_head(model: Architecture, config: ModelConfig) -> Architecture:
    saved = config.section(MODULES)
    if model.generates and is_classifier(config):
        score = Affine("score", len(labels(config)), model.hidden, bias=False)
        model = _without_language_head(replace(model, pooler=classifier(config, "last", score)))
    elif model.generates and not model.tied_head:
        bare = saved_class(config).endswith("Model") and "LMHead" not in saved_class(config)
        if not saved.get("has_lm_head", not bare):
            model = _without_language_head(model)
    if modules := [each for each in saved.get("modules", ()) if each["kind"] != "LogitScore"]:
        _check_inputs(saved.section("transformer"))
        unused = (*model.unused, r"(score|classifier|head|pooler)\..*")
        return replace(model, pooler=_of_modules(modules, model.hidden, config), unused=unused)
    return model


def _check_inputs(transformer: ModelConfig) -> None:
    """Each of these changes the tokens that a text becomes."""
    found = [key for key in INPUT_KEYS if transformer.get(key)]
    if "message" in transformer.get("modality_config", ()):
        found.append("modality_config.message, to pass texts through the chat template")
    if found:
        raise ConfigError(
            f"the model's sentence_bert_config.json sets {found[0]}, which Partita does not follow"
        )


def _without_language_head(model: Architecture) -> Architecture:
    """Start-up still runs the sampler, for which the embedding stands in."""
    return replace(model, generates=False, tied_head=True, draft=None)


def _of_modules(modules: list[dict[str, Any]], hidden: int, config: ModelConfig) -> Pooler:
    pooling, *rest = modules
    if pooling["kind"] != "Pooling":
        _refuse(pooling, "comes before any Pooling")
    modes = _modes(pooling)
    width, folders, normalize = hidden * len(modes), [], False
    layers: list[Affine | LayerNorm] = []
    for module in (each for each in rest if each["kind"] != "Dropout"):
        if normalize:
            _refuse(module, "comes after Normalize")
        if module["kind"] == "Normalize":
            normalize = True
            continue
        if module["kind"] == "Dense":
            layers.append(dense := _dense(module, width))
            width = dense.outputs
        elif module["kind"] == "LayerNorm":
            layers.append(LayerNorm(f"{module['path']}.norm", width, 1e-5))
        else:
            _refuse(module, "is none of Pooling, Dense, LayerNorm, Dropout and Normalize")
        folders.append(module["path"])
    pooler = Pooler(
        modes=modes,
        width=width,
        layers=tuple(layers),
        folders=tuple(folders),
        normalize=normalize or not config.section(MODULES).get("listed"),
        skips_prompt=not pooling["config"].get("include_prompt", True),
    )
    if config.section(MODULES).section("settings").get("model_type") != "CrossEncoder":
        return pooler
    names = tuple(f"LABEL_{index}" for index in range(width))
    return replace(pooler, labels=names, activation=_score_activation(config, width))


def _modes(module: dict[str, Any]) -> tuple[Mode, ...]:
    values = module["config"]
    switched = [name for name, (_, switch) in MODES.items() if values.get(f"pooling_mode_{switch}")]
    names = values.get("pooling_mode") or switched or "mean"
    names = [names] if isinstance(names, str) else names
    for name in set(names) - set(MODES):
        _refuse(module, f"has pooling_mode={name}, which is none of {', '.join(MODES)}")
    return tuple(MODES[name][0] for name in names)


def _dense(module: dict[str, Any], inputs: int) -> Affine:
    values = module["config"]
    name = values.get("activation_function", "Tanh").rpartition(".")[2]
    if name not in DENSE_ACTIVATIONS:
        _refuse(module, f"has the activation {name}, and not {' or '.join(DENSE_ACTIVATIONS)}")
    if values.get("use_residual"):
        _refuse(module, "has use_residual=true")
    if values.get("module_input_name") not in (None, "sentence_embedding"):
        _refuse(module, f"reads {values['module_input_name']}, and not the pooled vector")
    outputs, bias = values["out_features"], values.get("bias", True)
    return Affine(f"{module['path']}.linear", outputs, inputs, bias, DENSE_ACTIVATIONS[name])


def _score_activation(config: ModelConfig, count: int) -> ScoreActivation:
    stated = (
        config.section(MODULES).section("settings").get("activation_fn"),
        config.section("sentence_transformers").get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    if count == 1 and (function := next(filter(None, stated), None)):
        if (name := function.rpartition(".")[2]) not in SCORE_ACTIVATIONS:
            raise ConfigError(f"the model's scores pass {function}; only a sigmoid is supported")
        return SCORE_ACTIVATIONS[name]
    problem = config.get("problem_type")
    if count == 1 or problem == "multi_label_classification":
        return "sigmoid"
    return "none" if problem == "regression" else "softmax"


def _refuse(module: dict[str, Any], problem: str) -> NoReturn:
    raise ConfigError(
        f"the model's modules.json lists {module['kind']} in {module['path']!r}, which Partita "
        f"cannot run: it {problem}"
    )
