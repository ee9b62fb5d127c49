"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import inspect

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.model.shrinking import AFTER_HEAD, EXCEPTIONS, LAYERS, SIZES, VOCABULARY

_MOST_PARAMETERS = 40_000_000
# The largest output of the head. It is above every softcap in use (15 to 50).
_PEAK = 60.0
# Some defaults leave these unset, and their models cannot run so.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok")


def exists(model_type):
    return model_type in CONFIG_MAPPING


def build(model_type, seed=0, **settings):
    """In float32 and evaluation mode, with logits that are large and depend on the context."""
    config = tiny_config(CONFIG_MAPPING[model_type], **EXCEPTIONS.get(model_type, {}) | settings)
    is_causal_lm = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto = AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > _MOST_PARAMETERS:
        raise MemoryError(f"the shrunk config still has {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = auto.from_config(config, dtype=torch.float32).eval()
        _randomize(model)
        _raise_logits(model)
    return model


def tiny_config(config_class, default=None, **settings):
    default = default or config_class()
    accepted = inspect.signature(config_class.__init__).parameters
    shrunk = {}
    for name in accepted:
        value = vars(default).get(name)
        if hasattr(value, "to_dict"):
            inner = EXCEPTIONS.get(value.model_type, {}) | settings.pop(name, {})
            shrunk[name] = tiny_config(type(value), value, **inner)
        elif name in SIZES and type(value) is int and value > 0:
            shrunk[name] = SIZES[name]
        elif name in AFTER_HEAD and name in vars(default) and value in (None, 1):
            shrunk[name] = AFTER_HEAD[name]
        elif name in _NEEDED and name in vars(default) and value is None:
            shrunk[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            shrunk[name] = 3 + value % 8
        elif isinstance(value, list | tuple) and len(value) == getattr(default, "num_hidden_layers", None):
            shrunk[name] = _one_of_each(value)
    if "is_decoder" in accepted:
        shrunk["is_decoder"] = True
    return config_class(**shrunk | settings)


def _one_of_each(layers):
    """A setting for each layer, cut down so that a hybrid keeps each kind of layer."""
    kinds = [kind for at, kind in enumerate(layers) if kind not in layers[:at]]
    return [kinds[at % len(kinds)] for at in range(LAYERS)]


def _randomize(model):
    """Default weights are so small that context hardly matters, and a bias of zero hides its own loss."""
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2 and parameter.is_floating_point():
            parameter.normal_(std=0.05)
        elif name.endswith("bias") and not parameter.any():
            parameter.normal_(std=0.1)


def _raise_logits(model):
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear):
        return
    peaks = []
    with head.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max())):
        try:
            model(input_ids=torch.arange(20, 36)[None], use_cache=False)
        # A model that needs more than token ids is still built, for the driver to refuse.
        except Exception:
            return
    if peaks:
        # A weight of its own, since raising a tied one would raise the embeddings too.
        head.weight = torch.nn.Parameter(head.weight * _PEAK / peaks[0])
        _untie(model)


def _untie(model):
    """One setting governs every tie, and a saved model would lose whatever else still shared its memory."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(parameter.clone(), parameter.requires_grad))
