"""Write the checkpoints in floats/ with the tools that own their formats, and what those tools make of them.

    python tests/formats/make_floats.py [name ...]

It needs llmcompressor, compressed-tensors and nvidia-modelopt, and imports nothing of ours. "ct-g_idx" needs
compressed-tensors 0.13, since 0.20 writes no g_idx, and "ct-stacked-*" needs 0.21.
A KV cache needs a transformers that llmcompressor supports,
such as 5.17, or it is left out in silence. Each folder gets an expected.json: the tools' versions, the losses of IDS
with and without quantized activations, and the digests of the weights as the tool decodes them.
"""

import copy
import hashlib
import json
import shutil
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).with_name("floats")
IDS = torch.randint(1, 32, (1, 24), generator=torch.Generator().manual_seed(0))
EXPERTS = {
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32},
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 32},
}


def build(kind="llama"):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 32,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "head_dim": 16,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    config = AutoConfig.for_model(kind, **sizes | EXPERTS.get(kind, {}), initializer_range=0.2)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.config.architectures = [type(model).__name__]
    return model


def losses(model):
    logits = model(input_ids=IDS, use_cache=False).logits[0, :-1].double()
    return torch.nn.functional.cross_entropy(logits, IDS[0, 1:], reduction="none").tolist()


def digest(weight):
    # Adding zero turns -0.0 into 0.0.
    return hashlib.sha256((weight.detach().float().contiguous() + 0.0).numpy().tobytes()).hexdigest()[:16]


def record(folder, tools, weights, weights_alone, whole):
    expected = {"tools": {tool: version(tool) for tool in tools}, "ids": IDS[0].tolist()}
    expected |= {"digests": sorted(map(digest, weights)), "weights_alone": weights_alone, "whole": whole}
    for file in folder.iterdir():
        if file.name not in ("config.json", "model.safetensors", "hf_quant_config.json"):
            file.unlink()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def record_compressed(folder, model, tools):
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    layers = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    weights = [
        forward_quantize(layer, layer.weight, "weight", layer.quantization_scheme.weights)
        for layer in layers
        if layer.quantization_scheme.weights
    ]
    whole, schemes = losses(model), [layer.quantization_scheme for layer in layers]
    for layer, scheme in zip(layers, schemes, strict=True):
        layer.quantization_scheme = scheme.model_copy(
            update={"input_activations": None, "output_activations": None}
        )
    alone = losses(model)
    for layer, scheme in zip(layers, schemes, strict=True):
        layer.quantization_scheme = scheme
    return partial(record, folder, tools, weights, alone, whole)


def llmcompressor(folder, kind="llama", rotation=None, compress=True, **settings):
    from compressed_tensors.offload import update_offload_parameter
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform import QuIPModifier
    from llmcompressor.utils.dev import load_context
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    build(kind).save_pretrained(folder)
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(folder)
    recipe = [QuIPModifier(targets="Linear", ignore="lm_head", **rotation)] if rotation else []
    recipe.append(QuantizationModifier(**{"ignore": ["lm_head"]} | settings))
    data = Dataset.from_dict({"input_ids": IDS.tolist(), "attention_mask": torch.ones_like(IDS).tolist()})
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel({"a": 0}, "a")), pad_token="a"
    )
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe,
        dataset=data,
        num_calibration_samples=1,
        pipeline="basic",
    )
    if kind == "mixtral":
        # Calibration gives a gate and its up projection one scale, but the format lets them differ.
        for name, layer in model.named_modules():
            if name.endswith("up_proj"):
                update_offload_parameter(layer, "input_scale", layer.input_scale * 1.37)
    write = record_compressed(folder, model, ["llmcompressor", "compressed-tensors"])
    model.save_pretrained(folder, save_compressed=compress)
    write()


def stacked_experts(folder, source):
    from compressed_tensors.entrypoints.convert.converters import MoEExpertPacker

    shutil.copytree(FOLDER / source, folder, dirs_exist_ok=True)
    stored = MoEExpertPacker.from_pretrained(folder).process(load_file(FOLDER / source / "model.safetensors"))
    save_file(stored, folder / "model.safetensors")


def with_g_idx(folder):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = build()
    groups = {"group_0": group(ints(4, group_size=16, symmetric=False, actorder="group"))}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, quantization_status="frozen"))
    for layer in model.modules():
        if hasattr(layer, "quantization_scheme"):
            layer.weight_g_idx.copy_(torch.randperm(layer.in_features) // 16)
            grouped = layer.weight[:, layer.weight_g_idx.argsort()].unflatten(1, (-1, 16))
            scale, zero = calculate_qparams(*grouped.aminmax(dim=-1), layer.quantization_scheme.weights)
            layer.weight_scale.copy_(scale)
            layer.weight_zero_point.copy_(zero)
    write = record_compressed(folder, model, ["compressed-tensors"])
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.config.save_pretrained(folder)
    save_file(
        {name: it.contiguous() for name, it in model.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    write()


def modelopt(folder, preset, kind="llama", kv_cache=False, rules=()):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.nn.modules import tensor_quantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def round_to_nvfp4(values, size, amax, *_, **__):
        """ModelOpt's fake NVFP4 needs CUDA. Its own packing and unpacking run anywhere."""
        whole = (values.abs().max() if amax is None else amax.max()).float() / (6 * 448)
        packed, scale, _ = NVFP4QTensor.quantize(values.contiguous(), size, weights_scaling_factor_2=whole)
        return packed.dequantize(scale=scale, double_scale=whole, block_sizes={-1: size})

    tensor_quantizer.dynamic_block_quant = round_to_nvfp4
    settings = copy.deepcopy(getattr(mtq, preset))
    settings["quant_cfg"] += [*(mtq.FP8_KV_CFG["quant_cfg"] if kv_cache else ()), *rules]
    model = mtq.quantize(build(kind), settings, lambda model: model(input_ids=IDS))
    # Exporting gives layers that share an input the same scales, so the losses are taken from a twin that has them.
    from modelopt.torch.export.unified_export_hf import requantize_resmooth_fused_llm_layers

    requantize_resmooth_fused_llm_layers(model)
    whole = losses(model)
    active = [
        module
        for name, module in model.named_modules()
        if isinstance(module, TensorQuantizer) and "weight_quantizer" not in name and module.is_enabled
    ]
    for quantizer in active:
        quantizer.disable_quant()
    alone = losses(model)
    for quantizer in active:
        quantizer.enable_quant()
    export_hf_checkpoint(model, export_dir=folder)
    record(folder, ["nvidia-modelopt"], [], alone, whole)


def block_fp8(folder, scale_fmt):
    """transformers quantizes and decodes. Its kernels need a GPU, so compressed-tensors rounds the activations."""
    from compressed_tensors.quantization import QuantizationArgs, fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=(16, 16), scale_fmt=scale_fmt)
    owner, model = SimpleNamespace(quantization_config=settings), build("qwen3_moe")
    model.save_pretrained(folder)
    dense = load_file(folder / "model.safetensors")
    stored, names = dict(dense), [name for name in dense if name.endswith("_proj.weight")]
    for name in names:
        stored |= Fp8Quantize(owner).convert({name: dense[name]})
        dense[name] = Fp8Dequantize(owner)._dequantize_one(
            stored[name], stored[f"{name}_scale_inv"], torch.float32
        )
    save_file(dense, folder / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    alone, arguments = losses(model), QuantizationArgs(**floats(8, group_size=16, dynamic=True))

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            plain = (model.lm_head.weight, model.model.layers[0].mlp.gate.weight)
            if func is torch.nn.functional.linear and not any(args[1] is weight for weight in plain):
                scale, zero = compute_dynamic_scales_and_zp(args[0], arguments, None)
                scale = scale.log2().ceil().exp2() if scale_fmt == "ue8m0" else scale
                args = (fake_quantize(args[0], scale, zero, arguments), *args[1:])
            return func(*args, **kwargs or {})

    with Rounding():
        whole = losses(model)
    model.config.quantization_config = settings
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    record(folder, ["transformers", "compressed-tensors"], [dense[name] for name in names], alone, whole)


def gpt_oss(folder):
    """Every byte is a valid pair of MXFP4 values, so they are random. transformers decodes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = build("gpt_oss")
    stored, weights = dict(model.state_dict()), []
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, columns, rows = stored.pop(name).shape
        blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        weights.append(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        model.get_parameter(name).data = weights[-1]
    own = losses(model)
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    record(folder, ["transformers"], weights, own, own)


def ints(bits, **settings):
    return {"type": "int", "num_bits": bits, "strategy": "group"} | settings


def floats(bits, **settings):
    return ints(bits, type="float", **settings)


def group(weights, inputs=None, targets=("Linear",), **more):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs, **more}


def groups(*each, **settings):
    from_lists = {f"group_{number}": one for number, one in enumerate(each)}
    return partial(llmcompressor, config_groups=from_lists, **settings)


FP8 = floats(8, strategy="tensor")
MIXED = (
    group(ints(3, group_size=16, symmetric=False)),
    group(
        ints(8, strategy="channel"),
        ints(8, strategy="token", dynamic=True, symmetric=False),
        ["re:.*[qk]_proj"],
    ),
    group(ints(8, strategy="tensor"), ints(8, strategy="tensor", symmetric=False), ["re:.*v_proj"]),
    group(floats(8, strategy="channel"), floats(8, strategy="token", dynamic=True), ["lm_head"]),
    group(ints(8, strategy="channel"), ints(8, strategy="token", dynamic=True), ["re:.*up_proj"]),
    group(FP8, FP8, ["re:.*o_proj"], output_activations=FP8),
    group(ints(4, group_size=16), None, ["Embedding"]),
)
BLOCKS = group(floats(8, strategy="block", block_structure=[24, 16]), floats(8, group_size=16, dynamic=True))
INT4 = group(ints(4, group_size=16))
FP8_ATTENTION = [
    {"quantizer_name": f"*self_attn*{part}_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    for part in ("weight", "input")
]
SMALL_BLOCKS = {"num_bits": (4, 3), "block_sizes": {-1: 16, -2: 16}}
CASES = {
    "ct-fp8-kv": partial(llmcompressor, targets="Linear", scheme="FP8", kv_cache_scheme=FP8),
    "ct-fp8-blocks": groups(BLOCKS, kv_cache_scheme=floats(8, strategy="attn_head")),
    "ct-fp8-mixtral": partial(llmcompressor, kind="mixtral", targets="Linear", scheme="FP8"),
    "ct-nvfp4-experts": partial(llmcompressor, kind="qwen3_moe", targets="Linear", scheme="NVFP4", ignore=[]),
    "ct-mxfp4": partial(llmcompressor, targets="Linear", scheme="MXFP4", ignore=[]),
    "ct-mxfp8": partial(llmcompressor, targets="Linear", scheme="MXFP8"),
    "ct-int4-experts": groups(group(ints(4, group_size=16, symmetric=False)), kind="qwen3_moe"),
    "ct-mixed": groups(*MIXED, ignore=["re:.*gate_proj"]),
    "ct-frozen": groups(*MIXED, ignore=[], compress=False),
    "ct-hadamard": groups(INT4, rotation={"transform_type": "hadamard", "transform_block_size": 16}),
    "ct-random-hadamard": groups(
        group(FP8, FP8), rotation={"transform_type": "random-hadamard", "transform_block_size": 8}
    ),
    "ct-stacked-int4": partial(stacked_experts, source="ct-int4-experts"),
    "ct-stacked-nvfp4": partial(stacked_experts, source="ct-nvfp4-experts"),
    "ct-g_idx": with_g_idx,
    "modelopt-fp8-kv": partial(modelopt, preset="FP8_DEFAULT_CFG", kv_cache=True),
    "modelopt-fp8-channels": partial(modelopt, preset="FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt-fp8-blocks": partial(
        modelopt,
        preset="FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
        rules=[{"quantizer_name": "*proj.weight_quantizer", "cfg": SMALL_BLOCKS}],
    ),
    "modelopt-fp8-fused": partial(modelopt, preset="FP8_DEFAULT_CFG", kind="gpt_oss"),
    "modelopt-nvfp4-fused": partial(modelopt, preset="NVFP4_DEFAULT_CFG", kind="gpt_oss"),
    "modelopt-nvfp4-llama4": partial(modelopt, preset="NVFP4_DEFAULT_CFG", kind="llama4_text"),
    "modelopt-nvfp4-awq": partial(modelopt, preset="NVFP4_AWQ_LITE_CFG"),
    "modelopt-mixed-experts": partial(
        modelopt, preset="NVFP4_DEFAULT_CFG", kind="qwen3_moe", rules=FP8_ATTENTION
    ),
    "fp8-blocks-experts": partial(block_fp8, scale_fmt="float"),
    "fp8-ue8m0-experts": partial(block_fp8, scale_fmt="ue8m0"),
    "mxfp4-gpt-oss": gpt_oss,
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CASES:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / name).mkdir(parents=True)
        CASES[name](FOLDER / name)
